"""The IR: sizes, types, ops, programs, and the passes that know nothing of kernels."""
