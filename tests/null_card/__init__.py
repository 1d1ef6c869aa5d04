"""A CUDA card whose kernels do nothing, for an environment with torch's CUDA build.

A preloaded library stands in for the CUDA runtime and driver, cuBLAS, cuDNN and NCCL. Above it,
torch's own autograd, attention selector, allocator, compiler and CUDA graphs run unchanged. It
shows crashes, the kernels chosen, launches, synchronisations and memory. It shows no number and
no time, nor what cuDNN and NCCL would refuse or allocate.
"""
