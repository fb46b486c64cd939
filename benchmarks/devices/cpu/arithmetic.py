"""A model's matrix arithmetic, and the most that this CPU can do in a second."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness.steps import Step
from benchmarks.workloads.gpu import Workload
from triweld.fusion.targets.cpu import this_cpu
from triweld.runtime.cpu.toolchain import find_toolchain

CHAINS, STEPS, ROUNDS = 12, 1 << 26, 5
_MULTIPLY_ADDS = """
typedef float lanes __attribute__((vector_size(BYTES)));
__attribute__((visibility("default"))) int multiply_add(int steps) {
    lanes sums[CHAINS], factor = (lanes){0} + 1.0f / steps;
#pragma GCC unroll 16
    for (int k = 0; k < CHAINS; k++) sums[k] = factor + (float)k;
    while (steps--)
#pragma GCC unroll 16
        for (int k = 0; k < CHAINS; k++) sums[k] = sums[k] * factor + factor;
#pragma GCC unroll 16
    for (int k = 1; k < CHAINS; k++) sums[0] += sums[k];
    return sums[0][0];
}
"""


def flops_of(workload: Workload) -> int:
    """Of the GEMMs and convolutions of one step. Attention counts its masked scores too."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        if workload.train:
            Step(workload, shares=True)()
        else:  # under `no_grad`, the counter fails at a module that is given a view of a weight
            torch.enable_grad()(workload.function)(*workload.inputs)
    return counter.get_total_flops()


def peak_flop_rate() -> float:
    """Of independent fp32 multiply-adds in registers, on as many threads as torch uses."""
    cpu, threads, least = this_cpu(), torch.get_num_threads(), float("inf")
    flags = "-O3", "-ffp-contract=fast", f"-DBYTES={cpu.vector_bytes}", f"-DCHAINS={CHAINS}"
    library = find_toolchain().library(_MULTIPLY_ADDS, flags)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(ROUNDS):
            start = time.perf_counter()
            list(pool.map(library.multiply_add, [STEPS] * threads))
            least = min(least, time.perf_counter() - start)
    return 2 * cpu.lanes * CHAINS * STEPS * threads / least
