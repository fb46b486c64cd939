"""`mode="max-autotune"`, with a timer that the tests supply."""

import dataclasses

import pytest
import torch

import triweld as tw
from tests.helpers import assert_same
from triweld.runtime.autotune import search
from triweld.runtime.cuda import binary

pytestmark = pytest.mark.usefixtures("empty_cache")
TUNED = "max-autotune-no-cudagraphs"


class Stopwatch:
    """Triton's kernels take the next of `times`; whatever calls cuBLAS takes `cublas`."""

    def __init__(self, gpu, times, cublas=1.0):
        self.gpu, self.times, self.cublas, self.timed = gpu, list(times), cublas, []
        gpu.seconds = self

    def __call__(self, work):
        self.gpu.launched.clear()
        work()
        schedule = self.gpu.launched[0].launch.kernel.schedules[0]
        if not schedule.nest.gemms:
            return self.cublas
        self.timed.append(schedule.config)
        return self.times.pop(0)


@pytest.fixture(autouse=True)
def _few_candidates(monkeypatch):
    monkeypatch.setattr(search, "MOST_CANDIDATES", 3)


def layer():
    b = tw.NetBuilder()
    x, w = b.create_input("float16", (64, 32)), b.create_input("float16", (48, 32))
    program = b.build(b.relu(x @ w.T))
    return program, (torch.randn(64, 32).half(), torch.randn(48, 32).half())


def running(gpu, program, inputs, **options):
    """Check the values, and give the tiles of the last launch."""
    assert_same(tw.compile(program, **options)(*inputs), tw.evaluate(program, *inputs))
    return gpu.launched[-1].launch.kernel.schedules[0].config


def test_by_default_nothing_is_timed(gpu):
    watch, (program, inputs) = Stopwatch(gpu, []), layer()
    tiles = running(gpu, program, inputs)
    assert not watch.timed
    assert (
        tw.explain(program).kernels[0].choice == f"{tiles}: by the cost model; cuBLAS saves little"
    )


def test_the_fastest_runs_is_reported_and_is_remembered(gpu):
    watch, (program, inputs) = Stopwatch(gpu, [3e-6, 1e-6, 2e-6]), layer()
    copies, state = [x.clone() for x in inputs], torch.get_rng_state()
    assert running(gpu, program, inputs, mode=TUNED) == watch.timed[1]
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, inputs, copies))
    choice = tw.explain(program, mode=TUNED).kernels[0].choice
    assert choice.startswith(f"{watch.timed[1]}: 1.0 µs, the fastest of 3 measured; against cuBLAS")
    for mode in (TUNED, "default"):
        assert running(gpu, program, inputs, mode=mode) == watch.timed[1]
    assert len(watch.timed) == 3


def test_cublas_wins_only_under_max_autotune(gpu):
    watch, (program, inputs) = Stopwatch(gpu, [3e-6, 4e-6, 5e-6], cublas=2e-6), layer()
    assert list(running(gpu, program, inputs, mode=TUNED).blocks) == ["x"]
    library, epilogue = tw.explain(program, mode=TUNED).steps
    assert (library.name, library.kind, epilogue.kind) == ("cublas", "library", "pointwise")
    assert library.choice.startswith("cuBLAS and a separate epilogue: 2.0 µs measured")
    assert running(gpu, program, inputs) == watch.timed[0]


def test_a_candidate_with_other_values_is_dropped(gpu, monkeypatch):
    watch, (program, inputs) = Stopwatch(gpu, [3e-6, 2e-6]), layer()
    second = tw.explain(program).kernels[0]._launch.kernel.schedules[0].candidates[1]
    interpret = gpu._interpret

    def one_program_short(launched):
        is_faulty = launched.launch.kernel.schedules[0].config == second
        interpret(launched._replace(programs=launched.programs - is_faulty))

    monkeypatch.setattr(gpu, "_interpret", one_program_short)
    monkeypatch.setattr(gpu, "empty", lambda *layout: type(gpu).empty(gpu, *layout).fill_(7))
    assert running(gpu, program, inputs, mode=TUNED) == watch.timed[1] != second
    assert len(watch.timed) == 2


@pytest.mark.parametrize("misfit", [{"spill_bytes": 8}, {"shared_bytes": 1 << 20}], ids=str)
@pytest.mark.parametrize("mode", ["default", TUNED])
def test_a_candidate_that_does_not_fit_never_runs(gpu, monkeypatch, misfit, mode):
    watch, (program, inputs) = Stopwatch(gpu, [1e-6] * 3), layer()
    first, real = (
        tw.explain(program).kernels[0]._launch.kernel.schedules[0].config,
        binary.compile_launch,
    )

    def compile_launch(launch):
        is_first = launch.kernel.schedules[0].config == first
        return dataclasses.replace(real(launch), **misfit if is_first else {})

    for module in (binary, search, gpu):
        monkeypatch.setattr(module, "compile_launch", compile_launch)
    tiles = running(gpu, program, inputs, mode=mode)
    assert first not in [tiles, *watch.timed]
    assert tw.explain(program, mode=mode).kernels[0].choice.startswith(f"{tiles}: ")


def test_the_budget_ends_a_search_and_a_larger_one_takes_it_up(gpu):
    watch, (program, inputs) = Stopwatch(gpu, [3e-6, 3e-6, 2e-6, 1e-6]), layer()
    for _ in range(2):
        assert running(gpu, program, inputs, mode=TUNED, tuning_seconds=0) == watch.timed[0]
    assert len(watch.timed) == 1
    assert running(gpu, program, inputs, mode=TUNED, tuning_seconds=600) == watch.timed[3]


def test_a_long_search_shows_progress(gpu, monkeypatch, capsys):
    monkeypatch.setattr("triweld.support.progress.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    Stopwatch(gpu, [1e-6] * 3)
    running(gpu, *layer(), mode=TUNED)
    assert "triweld: tuning" in capsys.readouterr().err


def test_a_kernel_that_updates_its_input_is_tuned_on_copies(gpu):
    def update(weight, x):
        weight.add_(x.T @ x)

    watch = Stopwatch(gpu, [3e-6, 2e-6, 1e-6])
    weight, x = torch.randn(32, 32).half(), torch.randn(16, 32).half()
    want = weight + x.T @ x
    torch.compiler.reset()
    torch.compile(update, backend="triweld", mode=TUNED)(weight, x)
    assert_same(weight, want)
    assert len(watch.timed) == 3


def test_a_negative_budget_is_refused():
    with pytest.raises(tw.TriweldError, match="tuning_seconds is a time of 0 or more, not -1"):
        tw.compile(layer()[0], tuning_seconds=-1)


def test_a_candidate_that_triton_fails_on_is_dropped(gpu, monkeypatch):
    def compile_launch(launch):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setattr(gpu, "compile_launch", compile_launch)
    watch = Stopwatch(gpu, [1e-6])
    assert [running(gpu, *layer(), mode=TUNED)] == watch.timed
