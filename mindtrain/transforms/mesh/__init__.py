"""Our GPT on a device mesh.

The context and tensor ranks of a row are given the same batch, and return the same results as one
device. In between, each holds its own tokens of the residual stream. Parameters are plain tensors
of a rank's own size, since the blocks fuse projections and run kernels that take no DTensor.
"""
