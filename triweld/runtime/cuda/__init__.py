"""The CUDA engine: compiling, launching and CUDA graphs."""
