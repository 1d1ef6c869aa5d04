"""The conventions for a row of tokens, which the loader, the model and the kernels share."""

IGNORED = -100  # the target of a token that is not learned
MAX_SEQUENCES = 256  # in one packed row
