"""The marks of a slow kernel, which show in its plan and its machine code.

A kernel that spills is always marked. The other marks count only in a kernel that the time model
expects to be long, and well short of the chip's limits.
"""

import math
from collections.abc import Iterator

from triweld.codegen_triton.host.launch import Launch
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.runtime.cuda.binary import Binary
from triweld.tools import sass
from triweld.tools.explain.machine_code import compiled_seconds

MOST_SPILL_BYTES = 64  # so few stay in L1, and are seldom in a loop
SHORT_SECONDS = 5e-6  # by its plan. Reading such a kernel's code would only take time.
LONG_SECONDS = 25e-6
SLOW, VERY_SLOW = 2.5, 6  # times the roofline
MOST_PADDING = 1.7  # lanes for each element
_PRODUCTS = ("HGMMA", "QGMMA", "IGMMA", "HMMA", "IMMA")


def marks(launch: Launch, binary: Binary, model: TimeModel) -> Iterator[str]:
    if excess := binary.excess_over(model.target):
        yield excess
    if binary.spill_bytes > MOST_SPILL_BYTES:
        yield f"spills {binary.spill_bytes} bytes"
    if model.seconds(work := launch.work(model)) < SHORT_SECONDS:
        return
    seconds = compiled_seconds(launch, binary, model)
    distance = seconds / (_floor(work, model) + model.target.launch_seconds)
    if seconds < LONG_SECONDS or distance < SLOW:
        return
    causes = [*_in_the_code(launch, binary, work), *_in_the_plan(launch, work, model)]
    if not causes and distance > VERY_SLOW:
        causes = ["does far more work than its bytes and products call for"]
    yield from (f"{x} ({seconds * 1e6:,.0f} µs, {distance:.1f} times its floor)" for x in causes)


def _floor(work: Work, model: TimeModel) -> float:
    """The roofline, with the additions to one address that no kernel could make at once."""
    atomics = work.contended_atomics * model.target.costs.atomic_seconds
    return max(model.roofline_seconds(work), atomics)


def _in_the_code(launch: Launch, binary: Binary, work: Work) -> Iterator[str]:
    code = sass.disassembled(binary.cubin)
    loops = sass.innermost_loops(code)
    products = [loop for loop in loops if sass.matching(loop, *_PRODUCTS)]
    hot = min(products, key=len, default=code)
    # A persistent loop holds the epilogue, whose plain loads of a bias are narrow and harmless.
    loads = (
        ["LDGSTS"] if work.is_persistent and sass.matching(hot, "UTMALDG") else ["LDG.", "LDGSTS"]
    )
    widths = list(map(sass.width_of, sass.matching(hot, *loads, "STG")))
    if sum(width < (8 if products else 4) for width in widths) >= max(len(widths) / 2, 8):
        yield "loads or stores a few bytes at a time"
    if products and not work.is_persistent and sass.matching(hot, "LDG."):
        yield "waits for loads in its main loop"
    if len(sass.matching(hot, "WARPGROUP.DEPBAR")) >= len(sass.matching(hot, *_PRODUCTS[:3])) > 2:
        yield "waits for each wgmma"
    has_attention = any(x.nest.kind == "attention" for x in launch.kernel.schedules)
    if has_attention and not sass.matching(code, *_PRODUCTS):
        yield "is attention with no tensor cores"


def _in_the_plan(launch: Launch, work: Work, model: TimeModel) -> Iterator[str]:
    if model.target.is_starved_by(work.programs or 0):
        yield f"has only {work.programs} programs"
    main = max(launch.kernel.schedules, key=lambda x: x.scheduler.work(x.config, model).bytes)
    sizes = ((model.guess(main.nest.extents[x]), n) for x, n in main.config.blocks.items())
    padding = math.prod(math.ceil(size / block) * block / max(size, 1) for size, block in sizes)
    if padding > MOST_PADDING:
        yield f"has {padding:.1f} lanes for each element"
