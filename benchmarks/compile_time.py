"""Compile time up to Triton source, with no GPU: for long chains of ops, and for two blocks."""

import gc
import time
from collections.abc import Callable
from functools import partial

import triweld as tw
from benchmarks.workloads import gpu
from triweld.compiler import Options, Pipeline
from triweld.frontend.builder import Variable
from triweld.frontend.fx.queries import example
from triweld.frontend.fx.runner import GraphRunner
from triweld.fusion.targets.gpu import DEFAULT_TARGET
from triweld.tools.tracing import trace

LENGTHS = (2_000, 20_000)
MOST_GROWTH = 13
Link = Callable[[tw.NetBuilder, Variable, Variable], Variable]

CHAINS: dict[str, list[Link]] = {
    "pointwise": [lambda b, x, w: x + w, lambda b, x, w: b.tanh(x), lambda b, x, w: x * 1.5],
    "mixed": [
        lambda b, x, w: x @ w,
        lambda b, x, w: x + w,
        lambda b, x, w: b.gelu(x),
        lambda b, x, w: x.T,
        lambda b, x, w: b.softmax(x),
    ],
}


def chain(links: list[Link], length: int) -> tw.Program:
    b = tw.NetBuilder("chain")
    x, w = (b.create_input("float32", (64, 64), name) for name in "xw")
    for k in range(length):
        x = links[k % len(links)](b, x, w)
    return b.build(x)


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The least processor time of a few runs."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def block_seconds(name: str) -> float:
    """From the ATen graphs of the forward and the backward to their source; tracing is left out."""
    workload = gpu.on_meta(name)
    graphs = trace(workload.function, workload.inputs, {}, Pipeline(Options()), True, False).runners

    def to_source() -> None:
        for traced in graphs:
            for subgraph in GraphRunner(traced.module, name, Pipeline(Options())).subgraphs:
                strides = [example(node).stride() for node in subgraph.operands]
                subgraph.executable.module(strides, {}, DEFAULT_TARGET)

    return seconds(to_source)


def main() -> None:
    for name in ("gpt2_block_train", "llama_block_train"):
        print(f"{name}: {block_seconds(name):.2f} s from ATen to source")
    print(f"| Chain | {LENGTHS[0]:,} ops | {LENGTHS[1]:,} ops | Growth (goal: {MOST_GROWTH}) |")
    print("|---|---|---|---|")
    for name, links in CHAINS.items():
        short, long = (seconds(partial(tw.explain, chain(links, length))) for length in LENGTHS)
        print(f"| {name} | {short:.2f} s | {long:.2f} s | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
