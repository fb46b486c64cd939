"""The goals for an H100, and the figures that they are about."""

from functools import partial

from benchmarks.devices.gpu.groups import (
    CUBLAS,
    FLEX,
    INDUCTOR_TUNED,
    TRITON_LAUNCHES,
    TRIWELD_TUNED,
)
from benchmarks.harness.contenders import EAGER, INDUCTOR, TRIWELD, Contender
from benchmarks.harness.results import Results, RowResults, ratio
from benchmarks.reporting.goals import Column, Goal, speed_goal, speed_over

_ON_THE_DEVICE = speed_over(INDUCTOR, clock="device")


def goals(results: Results) -> list[Goal]:
    def on_the_device(*groups: str, bar: float, on_average: bool) -> Goal:
        text = f"{' and '.join(groups)}: speed of triweld over inductor, on the device"
        return Goal(text, results.of(*groups), _ON_THE_DEVICE, bar, on_average)

    def compiling(theirs: Contender, bar: float) -> Goal:
        def figure(row: RowResults) -> float | None:
            return ratio(row.compile_seconds(theirs), row.compile_seconds(TRIWELD))

        text = f"cold compile: time of {theirs.name} over {TRIWELD.name}"
        return Goal(text, results.of("workloads"), figure, bar, on_average=True)

    def warm(ours: Contender) -> Goal:
        def figure(row: RowResults) -> float | None:
            start = row.get(ours, "warm")
            return start and float(not start["kernels_compiled"] and not start["timings_taken"])

        text = f"warm start: {ours.name} compiles no kernel and tunes nothing (1 if so)"
        return Goal(text, results.of("workloads"), figure, 1, ours=ours)

    speed, bandwidth = partial(speed_goal, results), partial(_share_of_bandwidth, results)
    memory_bound = [row for row in results.of("workloads", "memory") if not row.flops]
    return [
        on_the_device("models", bar=1.15, on_average=True),
        on_the_device("models", bar=0.97, on_average=False),
        on_the_device("workloads", "attention", bar=1.5, on_average=True),
        speed("workloads", INDUCTOR, 0.97),
        speed("workloads", INDUCTOR_TUNED, 1, on_average=True),
        speed("workloads", INDUCTOR_TUNED, 1, on_average=True, ours=TRIWELD_TUNED),
        speed("workloads", EAGER, 1),
        speed("gemm", CUBLAS, 0.95, on_average=True),
        speed("skinny", CUBLAS, 0.95, on_average=True),
        Goal("memory: share of the copy bandwidth", memory_bound, bandwidth, 0.9),
        speed("launch", TRITON_LAUNCHES, 2),
        compiling(INDUCTOR, 1),
        compiling(INDUCTOR_TUNED, 5),
        warm(TRIWELD),
        warm(TRIWELD_TUNED),
        speed("attention", INDUCTOR, 3),
        speed("attention", FLEX, 1),
    ]


def columns(results: Results) -> dict[str, list[Column]]:
    def floor(row: RowResults) -> float:
        """The roofline: the least seconds that the ceilings allow."""
        machine = results.machine
        return max(row.bytes / machine["bytes_per_second"], row.flops / machine["flops_per_second"])

    roofline = [
        Column("floor, µs", lambda row: floor(row) * 1e6, ",.1f", is_ratio=False),
        Column("triweld / floor", lambda row: ratio(row.seconds(TRIWELD), floor(row))),
    ]
    on_the_device = Column("over inductor, on the device", _ON_THE_DEVICE)
    bandwidth = Column("of a copy's rate", partial(_share_of_bandwidth, results), ".0%")
    return {
        "models": [Column("with the host's time", speed_over(INDUCTOR, clock="step"))],
        "workloads": [on_the_device, *roofline, bandwidth],
        "attention": [on_the_device, *roofline],
        "memory": [bandwidth],
        "gemm": roofline,
        "skinny": roofline,
    }


def _share_of_bandwidth(results: Results, row: RowResults) -> float | None:
    """Triweld's rate over a copy's, on a row with no matmul. A workload has its plan's bytes."""
    rate = ratio(row.get(TRIWELD, "planned_bytes") or row.bytes, row.seconds(TRIWELD, "device"))
    return None if row.flops else ratio(rate, results.machine.get("bytes_per_second"))
