"""A kernel's Triton IR as vectorised C.

`parser` reads the IR. `facts` and `bounds` find which lanes of a tile count, `storage` which tiles
go to memory, and `steps` which loops run. `kernel` prints them, with `nest`, `lanes` and
`templates`. The C that every kernel shares is in `include`.
"""
