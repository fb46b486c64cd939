"""The kernels of one step by name, with their times, from torch's profiler."""

from collections.abc import Callable, Iterable

from torch.profiler import profile

from benchmarks.devices.gpu.machine import SPIN_KERNEL, Machine, Stopwatch

Launch = tuple[str, float]  # a kernel's name and its microseconds
STEPS = 3
LONGEST_NAME = 160  # a library's templates run to thousands of characters


def start_profiler(machine: Machine) -> None:
    with profile(activities=[machine.activity]):
        machine.spin(1)
        machine.wait()


def record(run: Callable[[], object], machine: Machine) -> profile:
    """Profile a few steps as they are timed, each between two spin kernels."""

    def marked() -> None:
        run()
        machine.spin(1)

    watch = Stopwatch(machine)
    run()  # so that its memory is allocated
    host = watch.on_the_host(run)
    with profile(activities=[machine.activity]) as recorded:
        for _ in range(STEPS):
            watch.on_the_device(marked, 2 * host)  # the profiler slows the host
    return recorded


def launches_in(recorded: profile, machine: Machine) -> list[Launch]:
    events = sorted(filter(machine.is_kernel, recorded.events()), key=lambda x: x.time_range.start)
    return quickest((event.name, event.time_range.elapsed_us()) for event in events)


def quickest(launches: Iterable[Launch]) -> list[Launch]:
    """The last step's launches, each with its least time over the steps that launched the same."""
    stretches: list[list[Launch]] = [[]]
    for name, microseconds in launches:
        if SPIN_KERNEL in name:
            stretches.append([])
        else:
            stretches[-1].append((name[:LONGEST_NAME], round(microseconds, 2)))
    # From the end, since a profiler can miss its first events. Flushes lie between the steps.
    steps = stretches[-2::-2]
    names = [[name for name, _ in step] for step in steps]
    alike = [step for step, launched in zip(steps, names) if launched == names[0]]
    return [min(same) for same in zip(*alike)]
