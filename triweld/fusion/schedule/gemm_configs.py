"""The configs that a GEMM kernel can have, ranked by the time model. Nothing is timed here."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch

from triweld.fusion.schedule.config import (
    EXACT_INT8_DEPTH,
    LARGEST_TILE,
    SMALLEST_DOT_AXIS,
    KernelConfig,
)
from triweld.fusion.schedule.gemm_work import GemmProblem, fits_twice, gemm_work, shared_bytes
from triweld.fusion.targets.cpu import CpuTarget
from triweld.fusion.targets.gpu import GpuTarget
from triweld.fusion.targets.time_model import TimeModel, Work
from triweld.graph.symbolic.indexing import next_power_of_two

MOST_PADDING = 1.35
MOST_TALL_TILES = 3  # that an epilogue loads and stores beside the largest accumulator


def ranked_configs(problem: GemmProblem, model: TimeModel) -> list[KernelConfig]:
    """The configs by estimated time. On a GPU, those that may spill or starve it come last."""
    target = model.target

    def seconds(config: KernelConfig) -> float:
        problems = [problem, *(problem._replace(extents=x) for x in problem.other_extents)]
        times = [model.seconds(gemm_work(x, config, model)) for x in problems]
        return math.prod(times) ** (1 / len(times))

    if isinstance(target, CpuTarget):
        return sorted(_cpu_configs(problem, target), key=seconds)
    assert isinstance(target, GpuTarget)
    tensor_cores = target.uses_tensor_cores(problem.dtype, model.tf32)
    smallest = problem._replace(extents=problem.least_extents or problem.extents)
    most, sides = target.accumulator_registers, [problem.extents[x] for x in "mn"]
    budget = problem.register_budget if problem.is_aligned and tensor_cores else most // 4

    def rank(config: KernelConfig) -> tuple[int, bool, bool, bool, float, int]:
        rows, columns = config.blocks["m"], config.blocks["n"]
        words = rows * columns * problem.accumulators * max(problem.dtype.itemsize // 4, 1)
        words *= problem.live_tiles
        allowed = min(2 * budget, most) if config.subtiled else budget
        allowed = min(allowed, most // 2) if _is_short_of_registers(problem, config) else allowed
        if problem.planes > 1:  # the epilogue has the registers of a block's sum again
            allowed = min(2 * allowed, most)
        spilled = max(words // (target.warp_size * config.warps) - allowed, 0)
        is_too_small = tensor_cores and rows < target.wgmma_rows <= problem.extents["m"]
        # Each group has a matrix of its own, so a narrow tile gets too little from L2.
        is_too_small |= problem.is_grouped and columns < target.typical_gemm_tile <= min(sides)
        is_starved = target.is_starved_by(smallest.tile_count(config))
        estimate = seconds(config)
        if config.tma:  # a short kernel gains less than its descriptors cost the host
            is_long = estimate > target.launch_seconds + target.small_kernel_seconds
            estimate *= target.tma_preference ** (-1 if is_long else 1)
        return spilled, config.stages < 3, is_too_small, is_starved, estimate, -config.stages

    distinct = {str(config): config for config in _gpu_configs(problem, target, tensor_cores)}
    ranked = sorted(((rank(config), config) for config in distinct.values()), key=lambda x: x[0])
    return [dataclasses.replace(config, may_spill=key[0] > 0) for key, config in ranked]


def _is_short_of_registers(problem: GemmProblem, config: KernelConfig) -> bool:
    """Whether pointers and tiles leave no room for the largest accumulator.

    A peeled tail takes many pointers. Without TMA, a gather has one for each of a thread's rows,
    and so has a tall tile's operand.
    """
    is_tall = config.blocks["m"] > GpuTarget.typical_gemm_tile
    loads_much = problem.loads_a_tile or problem.column_vectors > GpuTarget.light_column_vectors
    is_crowded = problem.gathers_a_tile or (is_tall and loads_much)
    has_many_tiles = is_tall and problem.loads_a_tile and problem.epilogue_tiles > MOST_TALL_TILES
    return config.peeled or has_many_tiles or (is_crowded and not config.tma)


def best_work(problem: GemmProblem, model: TimeModel) -> Work:
    """The work of the problem's best config."""
    return gemm_work(problem, ranked_configs(problem, model)[0], model)


def _gpu_configs(
    problem: GemmProblem, gpu: GpuTarget, tensor_cores: bool
) -> Iterator[KernelConfig]:
    """Each tile shape in each variant, with as many of its stages as shared memory holds."""
    for plain in _tiles(problem, gpu, tensor_cores):
        if tensor_cores and _tensor_memory_columns(problem, plain) > gpu.tensor_memory_columns:
            continue
        for config in _variants(problem, plain, gpu):
            config = _shrunk_to_fit(problem, _in_whole_lines(problem, config), gpu)
            if shared_bytes(problem, config, gpu) <= gpu.shared_bytes:
                yield config
            if tensor_cores and _may_hide_its_epilogue(problem, config, gpu):
                most = gpu.registers // (2 * gpu.warp_size * config.warps)
                yield dataclasses.replace(config, most_registers=most)


def _tiles(problem: GemmProblem, gpu: GpuTarget, tensor_cores: bool) -> Iterator[KernelConfig]:
    table = gpu.tensor_core_tiles if tensor_cores else gpu.scalar_core_tiles
    widest = next_power_of_two(problem.extents["n"])
    is_tall = problem.extents["m"] >= gpu.typical_gemm_tile
    if problem.planes > 1:
        table = gpu.plane_tiles
    elif tensor_cores and problem.extents["m"] <= SMALLEST_DOT_AXIS:
        table = gpu.skinny_tiles
    elif tensor_cores and problem.extents["n"] <= SMALLEST_DOT_AXIS and is_tall:
        table = tuple((columns, rows, *rest) for rows, columns, *rest in gpu.skinny_tiles)
    if problem.fields > 1:  # even its shallowest block is deep, and may fit no larger tile
        table = (*table, gpu.skinny_tiles[-1])
    for rows, columns, depth, warps, stages in table:
        depth = depth * 2 // problem.dtype.itemsize // problem.fields
        if (most := problem.deepest_block or depth) < depth:  # as many bytes stay in flight
            depth, stages = most, min(stages * depth // most, gpu.most_stages)
        if SMALLEST_DOT_AXIS in (rows, columns) and problem.is_bound_by_a_prologue:
            warps *= 2
        depth = depth if problem.is_aligned else min(depth, gpu.unaligned_depth)
        # With at least two steps along `k`, one can overlap the other.
        depth = max(min(depth, next_power_of_two(problem.extents["k"]) // 2), problem.least_depth)
        while depth > problem.least_depth and _padding(problem.extents["k"], depth) > MOST_PADDING:
            depth //= 2
        widths = [columns]
        if not tensor_cores:  # the whole width stays, for a launch that is shared with a wider GEMM
            widths.insert(0, min(columns, max(widest, SMALLEST_DOT_AXIS)))
        elif rows <= gpu.typical_gemm_tile:
            widths = [min(columns, max(widest, gpu.warp_size))]
        for width in widths:
            blocks = {"m": rows, "n": width, "k": depth, **problem.fixed_blocks}
            yield KernelConfig(blocks, warps, stages)


def _in_whole_lines(problem: GemmProblem, config: KernelConfig) -> KernelConfig:
    """Take two steps at once, if one would fetch no more than half a cache line of packed codes."""
    depth, right = config.blocks["k"], problem.prologues[1]
    is_packed = right is not None and problem.fields > 1 and problem.streams_along_depth
    is_short = right is not None and depth * right.bytes < GpuTarget.cache_line_bytes
    if not (is_packed and is_short) or problem.extents["k"] % (2 * depth):
        return config
    return dataclasses.replace(config, unrolled=2, stages=min(config.stages, 4))


def _padding(extent: int, block: int) -> float:
    """The lanes of a loop's blocks, for each of its elements."""
    return math.ceil(extent / block) * block / max(extent, 1)


def _shrunk_to_fit(problem: GemmProblem, config: KernelConfig, gpu: GpuTarget) -> KernelConfig:
    """`config` within shared memory. A prologue leaves half of it for changes of layout."""
    has_a_prologue = any(problem.prologues)
    while shared_bytes(problem, config, gpu) > gpu.shared_bytes // (2 if has_a_prologue else 1):
        depth = config.blocks["k"]
        if has_a_prologue and config.stages <= 3 and depth > problem.least_depth:
            config = dataclasses.replace(config, blocks={**config.blocks, "k": depth // 2})
        elif config.stages > 1:
            config = dataclasses.replace(config, stages=config.stages - 1)
        else:
            break
    return config


def _may_hide_its_epilogue(problem: GemmProblem, config: KernelConfig, gpu: GpuTarget) -> bool:
    """Whether two programs can run at once, which takes the few registers of a subtiled one."""
    is_long = problem.epilogue_instructions > gpu.light_epilogue * problem.accumulators
    has_two = problem.tile_count(config) >= gpu.programs_to_fill and not config.persistent
    is_lean = (
        config.subtiled and config.tma and problem.epilogue_instructions <= gpu.hidden_epilogue
    )
    is_lean &= not problem.sums_by_blocks
    is_lean &= not problem.is_grouped  # its stores take a pointer for each element
    return is_long and has_two and is_lean and fits_twice(problem, config, gpu)


def _variants(problem: GemmProblem, plain: KernelConfig, gpu: GpuTarget) -> Iterator[KernelConfig]:
    rows, columns, tiles = plain.blocks["m"], plain.blocks["n"], problem.tile_count(plain)
    has_tma = gpu.has_tma and problem.has_descriptors and problem.dtype.itemsize <= 2
    # With two accumulators in a flattened loop, ptxas makes each `wgmma` wait for the last.
    may_persist = problem.is_plain and problem.accumulators == 1 and not problem.is_grouped
    may_persist &= not problem.gathers_on_the_right  # there a flattened loop took 4 times as long
    allowed = (
        has_tma and rows >= gpu.wgmma_rows,
        may_persist and tiles > gpu.multiprocessors,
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
    """How many the accumulators take. So do an operand's sums, and each product of planes."""
    rows, columns, height = config.blocks["m"], config.blocks["n"], GpuTarget.tensor_memory_rows
    sums = (
        GpuTarget.operand_sum_columns
        * math.ceil(max(rows, columns) / height)
        * problem.operand_sums
    )
    tiles = GpuTarget.plane_products if problem.planes > 1 else problem.accumulators
    return tiles * columns * math.ceil(rows / height) + sums


def _cpu_configs(problem: GemmProblem, cpu: CpuTarget) -> Iterator[KernelConfig]:
    """Each tile whose accumulators fit a core's L2."""
    extents = problem.extents
    # Narrow elements in panels are multiplied as they are, but only in a tile of some size.
    is_narrow = problem.has_panels and problem.dtype.itemsize < 4
    least = 2 * SMALLEST_DOT_AXIS if is_narrow else problem.least_depth
    rows, columns, depth = (max(next_power_of_two(extents[x]), least) for x in "mnk")
    element_bytes = max(problem.dtype.itemsize, 4) * problem.accumulators
    most = max(cpu.cache_bytes // cpu.multiprocessors // element_bytes, cpu.smallest_block)
    most //= 4 if problem.window_run else 1  # each tap adds to them again
    heights = {problem.fixed_blocks.get("m") or min(rows, m) for m in cpu.gemm_tile_rows}
    widths = {problem.fixed_blocks.get("n") or min(columns, n) for n in cpu.gemm_tile_columns}
    if problem.has_a_vector and problem.are_converted:
        is_a_row = extents["m"] == 1
        sides = sorted({min(columns if is_a_row else rows, n) for n in cpu.gemm_tile_columns})
        for side in [n for n in sides if n * depth <= LARGEST_TILE] or sides[:1]:  # whole rows
            m, n = (1, side) if is_a_row else (side, 1)
            yield KernelConfig({"m": m, "n": n, "k": min(depth, LARGEST_TILE // side)})
        return
    converted_depth = cpu.converted_depth
    if problem.are_converted and problem.streams_along_depth and rows <= cpu.few_gemm_rows:
        # Its time goes to reading the right operand, which is quickest in whole rows.
        widths = {min(widths)}
        converted_depth = cpu.converted_elements // (
            min(widths) * problem.accumulators * problem.fields
        )
    if problem.dtype == torch.int8:
        converted_depth = min(converted_depth, EXACT_INT8_DEPTH)
    converted_depth = max(converted_depth, problem.least_depth)
    for m, n in itertools.product(sorted(heights), sorted(widths)):
        if min(m, extents["m"]) * min(n, extents["n"]) <= most:
            deepest = converted_depth if problem.are_converted else LARGEST_TILE // max(m, n)
            yield KernelConfig({"m": m, "n": n, "k": min(depth, problem.window_run or deepest)})
