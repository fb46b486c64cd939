"""A simulator of the PTX that Triton compiles, so that tests run compiled code with no GPU.

`engine` is the way in. `parser` reads a module and `threads` runs one block of it, with NumPy over
the threads. The instructions are in `arithmetic`, `accesses`, `warps`, `tensor_cores` and `tma`.
It sees neither what ptxas does to the PTX, nor races.
"""
