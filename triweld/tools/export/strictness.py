"""An exported module's second plan, for calls under stricter flags than the first was made for."""

from __future__ import annotations

import ast
import io
import tokenize

from triweld.codegen_triton.host.launch import Launch
from triweld.codegen_triton.host.module import Module
from triweld.compiler.choosing.estimates import is_a_convolution
from triweld.graph.ops.lookup import put
from triweld.support.flags import Flags

STRICTEST = Flags(tf32=False, tf32_convolutions=False, deterministic=True)
PREFIX = "_strict_"


def objections_to(module: Module) -> list[str]:
    """As code, each setting of torch's that forbids something that these kernels do."""
    rounding = list(filter(_rounds, module.launches))
    found = {
        "_forbids_tf32(torch.backends.cuda.matmul)": rounding,
        "_forbids_tf32(torch.backends.cudnn.conv)": any(map(is_a_convolution, rounding)),
        "torch.are_deterministic_algorithms_enabled()": any(map(_races, module.launches)),
    }
    return [condition for condition, applies in found.items() if applies]


def _rounds(launch: Launch) -> bool:
    gemms = (node for each in launch.kernel.schedules for node in each.nest.gemms)
    return any(launch.specialisation.rounds_to_tf32(x.operands[0].dtype) for x in gemms)


def _races(launch: Launch) -> bool:
    """On a CPU, one thread runs a kernel that adds to an element more than once."""
    scatters = (node for each in launch.kernel.schedules for node in each.body if node.op is put)
    is_serial = launch.specialisation.is_portable
    return any(
        not x.attrs["add"] or (x.result.dtype.is_floating_point and not is_serial) for x in scatters
    )


def as_the_second_plan(source: str) -> str:
    """`source` with `PREFIX` before each name that it defines, so that it hides nothing."""
    statements = ast.parse(source).body
    names = {x.name for x in statements if isinstance(x, ast.FunctionDef)}
    names |= {ast.unparse(x.targets[0]) for x in statements if isinstance(x, ast.Assign)}
    lines, tokens = source.split("\n"), list(tokenize.generate_tokens(io.StringIO(source).readline))
    for before, token in reversed(list(zip([tokens[-1], *tokens], tokens))):
        if token.type == tokenize.NAME and token.string in names and before.string != ".":
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column] + PREFIX + lines[row - 1][column:]
    return "\n".join(lines)
