"""The configs that a GEMM kernel can have, and their estimated work. Nothing is timed here."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from triweld.fusion.schedule.config import LARGEST_TILE, SMALLEST_DOT_AXIS, KernelConfig
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.symbolic.indexing import next_power_of_two


class GemmProblem(NamedTuple):
    """All that the config of a GEMM kernel depends on. The defaults are for a bare GEMM."""

    extents: Mapping[str, int]  # `k` is the total over a chain of GEMMs
    dtype: torch.dtype
    least_extents: Mapping[str, int] | None = None  # where symbolic ones may be smaller
    accumulators: int = 1
    unshared_loop: str = "n"  # along which a second accumulator has an operand of its own
    operand_sums: int = 0
    tile_columns: int | None = None  # if partial reductions fix that
    is_plain: bool = False  # it has one `k` loop and an elementwise epilogue
    # The operands.
    is_aligned: bool = True  # otherwise each element is loaded alone, and takes a pointer
    has_ragged_runs: bool = False  # a mask would cut 16 bytes, so whole blocks get their own loop
    has_descriptors: bool = False  # TMA can load them all
    are_converted: bool = False  # a CPU has to compute or widen them before it multiplies
    # The epilogue, for each element of the result.
    epilogue_bytes: int = 4  # loaded and stored
    staged_bytes: int = 4  # of those, how many are in shared memory at once
    epilogue_instructions: int = 0
    register_budget: int = GpuTarget.accumulator_registers  # what it leaves for the accumulators

    def tile_count(self, config: KernelConfig) -> int:
        tiles = (math.ceil(self.extents[loop] / config.blocks[loop]) for loop in "mn")
        return self.extents["b"] * math.prod(tiles)

    def loaded_bytes(self, config: KernelConfig) -> int:
        """By one tile, for each step along `k`."""
        second = config.blocks[self.unshared_loop] * (self.accumulators - 1)
        return (config.blocks["m"] + config.blocks["n"] + second) * self.dtype.itemsize


def ranked_configs(problem: GemmProblem, model: TimeModel) -> list[KernelConfig]:
    """By estimated time. But on a GPU, those that may spill or starve the chip come last."""
    target = model.target

    def seconds(config: KernelConfig) -> float:
        return model.seconds(gemm_work(problem, config, model))

    if isinstance(target, CpuTarget):
        return sorted(_cpu_configs(problem, target), key=seconds)
    assert isinstance(target, GpuTarget)
    tensor_cores = target.uses_tensor_cores(problem.dtype, model.tf32)
    smallest = problem._replace(extents=problem.least_extents or problem.extents)
    most = target.accumulator_registers
    budget = problem.register_budget if problem.is_aligned and tensor_cores else most // 4

    def rank(config: KernelConfig) -> tuple[int, bool, bool, bool, float]:
        rows, columns = config.blocks["m"], config.blocks["n"]
        words = rows * columns * problem.accumulators * max(problem.dtype.itemsize // 4, 1)
        allowed = min(2 * budget, most) if config.subtiled else budget
        allowed = min(allowed, most // 2) if config.peeled else allowed  # its tail takes pointers
        spilled = max(words // (target.warp_size * config.warps) - allowed, 0)
        loses_wgmma = tensor_cores and rows < target.wgmma_rows <= problem.extents["m"]
        is_starved = target.is_starved_by(smallest.tile_count(config))
        preference = target.overlap_preference if config.most_registers else 1
        return spilled, config.stages < 3, loses_wgmma, is_starved, seconds(config) / preference

    distinct = {str(config): config for config in _gpu_configs(problem, target, tensor_cores)}
    ranked = sorted(((rank(config), config) for config in distinct.values()), key=lambda x: x[0])
    return [dataclasses.replace(config, may_spill=key[0] > 0) for key, config in ranked]


def gemm_work(problem: GemmProblem, config: KernelConfig, model: TimeModel) -> Work:
    (batch, rows, columns, depth), target = map(problem.extents.__getitem__, "bmnk"), model.target
    operands = batch * (rows + columns) * depth * problem.dtype.itemsize
    work = Work(operands, dtype=problem.dtype, programs=problem.tile_count(config))
    if isinstance(target, GpuTarget):
        return _on_a_gpu(work, problem, config, target, model.tf32)
    assert isinstance(target, CpuTarget)
    # A CPU computes no more of a ragged tile than there is, but packs each operand for each tile.
    down, across = (max(math.ceil(problem.extents[x] / config.blocks[x]), 1) for x in "mn")
    left, right = target.packing_instructions
    right *= rows > target.unpacked_rows or problem.are_converted
    packing = (left * rows * across + right * columns * down) * (1 + problem.are_converted)
    share = math.prod(min(config.blocks[x] / max(problem.extents[x], 1), 1) for x in "mn")
    epilogue = batch * rows * columns * problem.epilogue_instructions
    steps = batch * depth * problem.accumulators
    return work._replace(
        flops=2 * steps * rows * columns,
        instructions=steps * packing * target.lanes + epilogue,
        program_starts=problem.tile_count(config),
        largest_share=share / max(batch, 1),
    )


def _on_a_gpu(
    work: Work, problem: GemmProblem, config: KernelConfig, gpu: GpuTarget, tf32: bool
) -> Work:
    """How much of the epilogue is exposed depends on what else the multiprocessor can do."""
    stores, arithmetic, starts = 1.0, 1.0, 1.0
    # With a long epilogue, a program of many warps takes over half of the registers.
    is_lean = problem.epilogue_instructions <= gpu.light_epilogue or config.warps <= 4
    if config.persistent:
        stores, arithmetic, starts = gpu.exposure_if_persistent
    elif _fits_twice(problem, config, gpu) and (config.most_registers or is_lean):
        stores, arithmetic, starts = gpu.exposure_if_shared
    tiles, depth = problem.tile_count(config), problem.extents["k"]
    area = config.blocks["m"] * config.blocks["n"]
    epilogues = tiles * (gpu.subtiling_overhead if config.subtiled else 1)
    products = area * problem.accumulators
    if not gpu.uses_tensor_cores(problem.dtype, tf32):
        products += gpu.shared_load_instructions * gpu.warp_size * config.warps
    return work._replace(
        flops=2 * tiles * products * depth,
        cached_bytes=tiles * depth * problem.loaded_bytes(config),
        stages=config.stages,
        tma=config.tma,
        exposed_bytes=stores * epilogues * area * problem.epilogue_bytes,
        instructions=arithmetic * epilogues * area * problem.epilogue_instructions,
        program_starts=starts * epilogues,
    )


def _fits_twice(problem: GemmProblem, config: KernelConfig, gpu: GpuTarget) -> bool:
    """If so, one program's epilogue overlaps the other's main loop."""
    words = config.blocks["m"] * config.blocks["n"] * problem.accumulators
    has_registers = words <= gpu.registers // 4  # half of what each would have
    return has_registers and 2 * _shared_bytes(problem, config, gpu) <= gpu.shared_bytes


def _gpu_configs(
    problem: GemmProblem, gpu: GpuTarget, tensor_cores: bool
) -> Iterator[KernelConfig]:
    """Each tile shape in each variant, with as many of its stages as shared memory holds."""
    table = gpu.tensor_core_tiles if tensor_cores else gpu.scalar_core_tiles
    is_skinny = tensor_cores and problem.extents["m"] <= gpu.skinny_tiles[0][0]
    for rows, columns, depth, warps, stages in gpu.skinny_tiles if is_skinny else table:
        depth = depth * 2 // problem.dtype.itemsize
        depth = depth if problem.is_aligned else min(depth, gpu.unaligned_depth)
        # With at least two steps along `k`, one can overlap the other.
        depth = max(min(depth, next_power_of_two(problem.extents["k"]) // 2), SMALLEST_DOT_AXIS)
        plain = KernelConfig(
            {"m": rows, "n": problem.tile_columns or columns, "k": depth}, warps, stages
        )
        if tensor_cores and _tensor_memory_columns(problem, plain) > gpu.tensor_memory_columns:
            continue
        for config in _variants(problem, plain, gpu):
            while config.stages > 1 and _shared_bytes(problem, config, gpu) > gpu.shared_bytes:
                config = dataclasses.replace(config, stages=config.stages - 1)
            if _shared_bytes(problem, config, gpu) <= gpu.shared_bytes:
                yield config
            if tensor_cores and _may_hide_its_epilogue(problem, config, gpu):
                most = gpu.registers // (2 * gpu.warp_size * warps)
                yield dataclasses.replace(config, most_registers=most)


def _may_hide_its_epilogue(problem: GemmProblem, config: KernelConfig, gpu: GpuTarget) -> bool:
    """Only a subtiled one stays within the registers that two programs leave each other."""
    is_long = problem.epilogue_instructions > gpu.light_epilogue * problem.accumulators
    has_two = problem.tile_count(config) >= gpu.programs_to_fill and not config.persistent
    is_lean = (
        config.subtiled and config.tma and problem.epilogue_instructions <= gpu.hidden_epilogue
    )
    return is_long and has_two and is_lean and _fits_twice(problem, config, gpu)


def _variants(problem: GemmProblem, plain: KernelConfig, gpu: GpuTarget) -> Iterator[KernelConfig]:
    rows, columns, tiles = plain.blocks["m"], plain.blocks["n"], problem.tile_count(plain)
    has_tma = gpu.has_tma and problem.has_descriptors and problem.dtype.itemsize == 2
    allowed = (
        has_tma and rows >= gpu.wgmma_rows,
        # With two accumulators in a flattened loop, ptxas makes each `wgmma` wait for the last.
        problem.is_plain and problem.accumulators == 1 and tiles > gpu.multiprocessors,
        problem.is_plain and min(rows, columns) >= 2 * gpu.wgmma_rows,
    )
    for tma, persistent, subtiled in itertools.product(*({False, may} for may in allowed)):
        persistent |= tiles > gpu.most_programs
        peeled = problem.has_ragged_runs and not tma
        if not (peeled and persistent) or tiles > gpu.most_programs:
            yield KernelConfig(
                plain.blocks, plain.warps, plain.stages, tma, persistent, subtiled, peeled
            )


def _tensor_memory_columns(problem: GemmProblem, config: KernelConfig) -> int:
    """An operand's sums are one more accumulator."""
    rows, columns, height = config.blocks["m"], config.blocks["n"], GpuTarget.tensor_memory_rows
    sums = (
        GpuTarget.operand_sum_columns
        * math.ceil(max(rows, columns) / height)
        * problem.operand_sums
    )
    return problem.accumulators * columns * math.ceil(rows / height) + sums


def _shared_bytes(problem: GemmProblem, config: KernelConfig, gpu: GpuTarget) -> int:
    """A persistent program stores one tile while it loads for the next, so it needs both."""
    loads = problem.loaded_bytes(config) * config.blocks["k"] * config.stages
    if not (config.persistent or config.tma):
        return loads
    stores = config.blocks["m"] * config.blocks["n"] * problem.staged_bytes
    stores //= 2 if config.subtiled and not gpu.stages_subtiles_together else 1
    return gpu.mbarrier_bytes + (loads + stores if config.persistent else max(loads, stores))


def _cpu_configs(problem: GemmProblem, cpu: CpuTarget) -> Iterator[KernelConfig]:
    """Each tile whose accumulators fit a core's L2."""
    extents = problem.extents
    rows, columns, depth = (max(next_power_of_two(extents[x]), SMALLEST_DOT_AXIS) for x in "mnk")
    element_bytes = max(problem.dtype.itemsize, 4) * problem.accumulators
    most = max(cpu.cache_bytes // cpu.multiprocessors // element_bytes, cpu.smallest_block)
    heights = {min(rows, m) for m in cpu.gemm_tile_rows}
    widths = {problem.tile_columns or min(columns, n) for n in cpu.gemm_tile_columns}
    for m, n in itertools.product(sorted(heights), sorted(widths)):
        if min(m, extents["m"]) * min(n, extents["n"]) <= most:
            deepest = cpu.converted_depth if problem.are_converted else LARGEST_TILE // max(m, n)
            yield KernelConfig({"m": m, "n": n, "k": min(depth, deepest)})
