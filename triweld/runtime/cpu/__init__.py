"""The native CPU engine: the C compiler, compiled kernels, their launches and their buffers."""
