"""A compiled kernel's machine code: its instructions and its loops. Counts are for one thread."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from triweld.support.compat import of_triton

_LINE = re.compile(r"/\*(\w{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")
SHORTEST_LOOP = 16  # a shorter one only waits at a barrier


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, such as "LDG.E.128"
    operands: str


Code = Sequence[Instruction]


def disassembled(cubin: bytes) -> Code:
    """Up to the last exit. What follows it are slow paths, such as that of a division."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(cubin)
        command = [of_triton.cuobjdump(), "-sass", str(file)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [Instruction(int(at, 16), *rest) for at, *rest in _LINE.findall(listing)]
    end = max(each.address for each in code if each.opcode == "EXIT")
    return [each for each in code if each.address <= end and each.opcode != "NOP"]


def loops(code: Code) -> list[Code]:
    """The body of each backward branch, in the order of their starts."""
    branches = (each for each in code if each.opcode.startswith("BRA"))
    spans = sorted((int(x.operands.rpartition("0x")[2], 16), x.address) for x in branches)
    bodies = ([x for x in code if first <= x.address <= last] for first, last in spans)
    return [body for body in bodies if len(body) >= SHORTEST_LOOP]


def innermost_loops(code: Code) -> list[Code]:
    found = loops(code)
    return [a for a in found if not any(set(b) < set(a) for b in found)]


def matching(code: Code, *prefixes: str) -> Code:
    return [each for each in code if each.opcode.startswith(prefixes)]
