"""The goals on a CPU, and the figures that they are about."""

import math
from functools import partial

from benchmarks.devices.cpu.groups import (
    CLONE,
    COPY,
    EAGER_FP32,
    FROZEN_INDUCTOR,
    FROZEN_PROGRAM,
    FROZEN_TRIWELD,
    GROUPS,
    SERVED,
    TORCH_MM,
    TRIWELD_INT8,
)
from benchmarks.devices.cpu.rows import COPIED_SHAPE
from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.results import Results, RowResults, ratio
from benchmarks.reporting.goals import Column, Goal, speed_goal, speed_over

OUTSIDE_THE_SPEED_GOAL = ("resnet18",)  # it has a goal of its own
SUMS = ("row_sums", "column_sums", "long_row_sums")
COPY_BYTES = 2 * 4 * math.prod(COPIED_SHAPE)  # read and written
_INT8_OVER_FP32 = speed_over(TRIWELD, ours=TRIWELD_INT8)


def goals(results: Results) -> list[Goal]:
    rows, whole = results.of, results.of("workloads")
    raced = [row for row in whole if row.name not in OUTSIDE_THE_SPEED_GOAL]
    resnet = [row for row in whole if row.name in OUTSIDE_THE_SPEED_GOAL]
    one_token = [row for row in rows("narrow") if row.name.endswith("_1")]
    speed, at_most = partial(speed_goal, results), partial(Goal, at_most=True)
    over_inductor, over_fp32 = speed_over(INDUCTOR), speed_over(EAGER_FP32)
    scaling, compiling = _two_threads_over_one, RowResults.compile_time_over_inductors
    return [
        *(goal for group in SERVED for goal in _goals_of_serving(results, group)),
        speed("workloads", INDUCTOR, 1.25, on_average=True)._replace(rows=raced),
        speed("workloads", INDUCTOR, 0.9)._replace(rows=raced),
        speed("gemm", TORCH_MM, 0.95, on_average=True),
        Goal("gemm: speed of two threads over one", rows("gemm"), scaling, 1.7, on_average=True),
        Goal("memory: share of a copy's bandwidth", rows("memory"), _share_of_like_copy, 0.85),
        at_most("peak memory: triweld over inductor", whole, RowResults.peak_over_inductors, 1.1),
        at_most("cold compile: time of triweld over inductor", whole, compiling, 0.5, True),
        at_most("warm start: kernels that triweld compiles", whole, _kernels_compiled_when_warm, 0),
        Goal("bf16: triweld's values are right (1 if so)", rows("bf16"), _is_right, 1),
        Goal("dynamic: triweld's values are right (1 if so)", rows("dynamic"), _is_right, 1),
        Goal("structured: speed over inductor, or else eager", rows("structured"), _over_a_peer, 1),
        Goal("resnet18: speed of triweld over inductor", resnet, over_inductor, 1.25),
        speed("families", INDUCTOR, 2, on_average=True),
        speed("families", INDUCTOR, 1.1),
        speed("lstm", EAGER, 2, on_average=True),
        speed("lstm", EAGER, 1),
        speed("images", INDUCTOR, 1),
        speed("narrow", INDUCTOR, 3),
        Goal("narrow, one token: speed of triweld over eager in fp32", one_token, over_fp32, 2),
        speed("generate", INDUCTOR, 1.25),
        Goal("generate: speed of int8 weights over fp32", rows("generate"), _INT8_OVER_FP32, 1.5),
    ]


def columns(results: Results) -> dict[str, list[Column]]:
    def rate(name: str, amount: str) -> Column:
        def figure(row: RowResults) -> float | None:
            return ratio(getattr(row, amount) / 1e9, row.seconds(TRIWELD))

        return Column(name, figure, ".1f", is_ratio=False)

    shares = (Column(f"of {x.name}", partial(_share_of_copy, copy=x), ".0%") for x in (CLONE, COPY))
    served = [
        Column("frozen, over the best", _over_the_best_peer),
        Column("as a program", partial(_over_the_best_peer, ours=FROZEN_PROGRAM)),
        Column("of the peak", _share_of_the_peak, ".0%"),
        Column("peak memory", _peak_over_frozen_inductors),
    ]
    return {
        **dict.fromkeys(SERVED, served),
        "gemm": [
            rate("GFLOP/s", "flops"),
            Column("2 threads over 1", _two_threads_over_one),
            Column("torch.mm's own", partial(_two_threads_over_one, contender=TORCH_MM)),
        ],
        "memory": [rate("GB/s", "bytes"), *shares],
        "generate": [Column("int8 over fp32", _INT8_OVER_FP32)],
    }


def _goals_of_serving(results: Results, group: str) -> list[Goal]:
    name = f"{group}: speed of triweld over the best peer"
    goal = partial(Goal, name, results.of(group), _over_the_best_peer, ours=FROZEN_TRIWELD)
    served = [row for row in results.of(group) if not row.get(FROZEN_TRIWELD, "skipped")]
    name = f"{group}: peak memory of triweld over inductor, both frozen"
    memory = Goal(name, served, _peak_over_frozen_inductors, 1, at_most=True, ours=FROZEN_TRIWELD)
    return [goal(1.25, on_average=True), goal(0.95), memory]


def _peak_over_frozen_inductors(row: RowResults) -> float | None:
    return row.peak_over_inductors(FROZEN_TRIWELD, FROZEN_INDUCTOR)


def _over_the_best_peer(row: RowResults, ours: Contender = FROZEN_TRIWELD) -> float | None:
    """Frozen Triweld's speed, if every peer has run. A training step is not frozen."""
    if row.get(ours, "skipped"):
        return row.speedup(TRIWELD, INDUCTOR) if ours is FROZEN_TRIWELD else None
    speeds = [row.speedup(ours, x) for x in GROUPS[row.group].contenders if not x.is_ours]
    return None if None in speeds else min(speeds)


def _share_of_the_peak(row: RowResults) -> float | None:
    return row.get(FROZEN_TRIWELD, "share_of_peak") or row.get(TRIWELD, "share_of_peak")


def _over_a_peer(row: RowResults) -> float | None:
    """Triweld's speed over Inductor, or over eager where Inductor cannot run the row."""
    return row.speedup(TRIWELD, EAGER if row.get(INDUCTOR, "failed") else INDUCTOR)


def _two_threads_over_one(row: RowResults, contender: Contender = TRIWELD) -> float | None:
    return ratio(*(row.get(contender, "threads", count, 1) for count in ("1", "2")))


def _share_of_copy(row: RowResults, copy: Contender) -> float | None:
    return ratio(ratio(row.bytes, row.seconds(TRIWELD)), ratio(COPY_BYTES, row.seconds(copy)))


def _share_of_like_copy(row: RowResults) -> float | None:
    """Triweld's bandwidth over that of the copy that is most like the row.

    A large new tensor costs a page fault for each page, in a kernel as in `clone`. A sum makes
    none, so it is held to the faster `copy_`.
    """
    return _share_of_copy(row, COPY if row.name in SUMS else CLONE)


def _kernels_compiled_when_warm(row: RowResults) -> float | None:
    """How many a warm start compiled. None unless the cold start shows that the count works."""
    cold, warm = (row.get(TRIWELD, start, "kernels_compiled") for start in ("cold", "warm"))
    return warm if cold else None


def _is_right(row: RowResults) -> float | None:
    return None if row.get(TRIWELD, "relative_error") is None else 1
