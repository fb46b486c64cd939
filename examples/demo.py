"""Compiles one MLP from NetBuilder and from torch.compile, and times both beside eager."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import nn

import triweld as tw

BATCH, WIDTH, HIDDEN, CLASSES = 2048, 256, 1024, 100
ROUNDS = 30


def built_like(model: nn.Sequential) -> tw.Program:
    b = tw.NetBuilder("mlp")
    x = b.create_input(tw.Float(32), ("batch", WIDTH), "x")
    hidden = b.gelu(x @ b.parameter(model[0].weight).T + b.parameter(model[0].bias))
    logits = hidden @ b.parameter(model[2].weight).T + b.parameter(model[2].bias)
    return b.build(b.softmax(logits))


def median_seconds(runs: Mapping[str, Callable], x: torch.Tensor) -> dict[str, float]:
    """They take turns, so that the machine's noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.perf_counter()
            run(x)
            if x.is_cuda:
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) for name, taken in times.items()}


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, CLASSES), nn.Softmax(-1)
    model, x = nn.Sequential(*layers).to(device), torch.randn(BATCH, WIDTH, device=device)
    program = built_like(model)
    report = tw.explain(program, x, target=None if x.is_cuda else "cpu")
    print(f"{program}\n\n{report}\n\nThe first kernel:\n\n{report.kernels[0].source}")

    compiled = {
        "NetBuilder": tw.compile(program),
        "torch.compile": torch.compile(model, backend="triweld", options={"fallback": "error"}),
    }
    want = model(x)
    for name, run in compiled.items():
        got = run(x)
        torch.testing.assert_close(got, want)
        print(f"{name} on {device} agrees with eager, to {(got - want).abs().max():.1e}")

    print(f"\nMeasured on {device}, the median of {ROUNDS} calls:")
    times = median_seconds({"eager": model, **compiled}, x)
    for name, seconds in times.items():
        print(f"  {name:14}{seconds * 1e3:8.3f} ms {times['eager'] / seconds:6.2f} x")


if __name__ == "__main__":
    main()
