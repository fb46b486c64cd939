"""The goals on a CPU, and the figures that they are about."""

from functools import partial

from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.cpu.contenders import CLONE, COPY, EAGER_FP32, TORCH_MM, TRIWELD_INT8
from benchmarks.harness.results import Results, RowResults, ratio
from benchmarks.reporting.goals import Goal

OUTSIDE_THE_SPEED_GOAL = ("resnet18",)  # it has a goal of its own
SUMS = ("row_sums", "column_sums", "long_row_sums")
LEAST_PEAK_BYTES = 1e6  # the resident size is too coarse to compare smaller peaks


def over_inductor(row: RowResults) -> float | None:
    return row.speedup(TRIWELD, INDUCTOR)


def over_a_peer(row: RowResults) -> float | None:
    """Eager stands in where Inductor cannot run the row."""
    return row.speedup(TRIWELD, EAGER if row.get(INDUCTOR, "failed") else INDUCTOR)


def over_torch_mm(row: RowResults) -> float | None:
    return row.speedup(TRIWELD, TORCH_MM)


def over_fp32(row: RowResults) -> float | None:
    return row.speedup(TRIWELD, EAGER_FP32)


def int8_over_fp32(row: RowResults) -> float | None:
    return row.speedup(TRIWELD_INT8, TRIWELD)


def two_threads_over_one(row: RowResults, contender: Contender = TRIWELD) -> float | None:
    return ratio(*(row.get(contender, "threads", count, 1) for count in ("1", "2")))


def bytes_per_second(row: RowResults, contender: Contender) -> float | None:
    return ratio(row.get(contender, "bytes") or row.bytes, row.seconds(contender))


def share_of_copy(row: RowResults, copy: Contender) -> float | None:
    return ratio(bytes_per_second(row, TRIWELD), bytes_per_second(row, copy))


def share_of_like_copy(row: RowResults) -> float | None:
    """A large new tensor costs a page fault for each page, in a kernel as in `clone`.

    A sum makes none, so it is held to the faster `copy_`.
    """
    return share_of_copy(row, COPY if row.name in SUMS else CLONE)


def peak_over_inductors(row: RowResults) -> float | None:
    peaks = (row.get(each, "peak_bytes") for each in (TRIWELD, INDUCTOR))
    return ratio(*(None if peak is None else max(peak, LEAST_PEAK_BYTES) for peak in peaks))


def compile_time_over_inductors(row: RowResults) -> float | None:
    return ratio(row.compile_seconds(TRIWELD), row.compile_seconds(INDUCTOR))


def first_call_over_inductors(row: RowResults) -> float | None:
    return ratio(*(row.get(each, "cold", "seconds") for each in (TRIWELD, INDUCTOR)))


def _kernels_compiled_when_warm(row: RowResults) -> float | None:
    """A count of none proves nothing unless the cold start's was higher."""
    cold, warm = (row.get(TRIWELD, start, "kernels_compiled") for start in ("cold", "warm"))
    return warm if cold else None


def _passed_the_check(row: RowResults) -> float | None:
    return None if row.get(TRIWELD, "relative_error") is None else 1


def judge(results: Results) -> list[dict[str, str]]:
    return [goal.judged(counts=not results.is_rehearsal) for goal in _goals(results)]


def _goals(results: Results) -> list[Goal]:
    def rows(group: str) -> list[RowResults]:
        return [row for row in results.rows if row.group == group]

    whole, gemms = rows("workloads"), rows("gemm")
    raced = [row for row in whole if row.name not in OUTSIDE_THE_SPEED_GOAL]
    resnet = [row for row in whole if row.name in OUTSIDE_THE_SPEED_GOAL]
    one_token = [row for row in rows("narrow") if row.name.endswith("_1")]
    speed = "workloads: speed of triweld over inductor"
    mean, at_most = partial(Goal, on_average=True), partial(Goal, at_most=True)
    return [
        mean(speed, raced, over_inductor, 1.25),
        Goal(speed, raced, over_inductor, 0.9),
        mean("gemm: speed of triweld over torch.mm", gemms, over_torch_mm, 0.95),
        mean("gemm: speed of two threads over one", gemms, two_threads_over_one, 1.7),
        Goal("memory: share of a copy's bandwidth", rows("memory"), share_of_like_copy, 0.85),
        at_most("peak memory: triweld over inductor", whole, peak_over_inductors, 1.1),
        mean(
            "cold compile: time of triweld over inductor",
            whole,
            compile_time_over_inductors,
            0.5,
            at_most=True,
        ),
        at_most("warm start: kernels that triweld compiles", whole, _kernels_compiled_when_warm, 0),
        *(
            Goal(
                f"{group}: triweld's values are right (1 if so)", rows(group), _passed_the_check, 1
            )
            for group in ("bf16", "dynamic")
        ),
        Goal("structured: speed over inductor, or else eager", rows("structured"), over_a_peer, 1),
        Goal("resnet18: speed of triweld over inductor", resnet, over_inductor, 1.25),
        Goal("images: speed of triweld over inductor", rows("images"), over_inductor, 1),
        Goal("narrow: speed of triweld over inductor", rows("narrow"), over_inductor, 3),
        Goal("narrow, one token: speed of triweld over eager in fp32", one_token, over_fp32, 2),
        Goal("generate: speed of triweld over inductor", rows("generate"), over_inductor, 1.25),
        Goal("generate: speed of int8 weights over fp32", rows("generate"), int8_over_fp32, 1.5),
    ]
