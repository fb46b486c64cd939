"""The rows on a GPU: whole models, workloads, and bare GEMMs, kernels and launches."""

from functools import partial
from itertools import chain

import torch

from benchmarks.devices.gpu.groups import GROUPS
from benchmarks.harness.rows import MEMORY_BOUND, SKINNY_ROWS, Row, bare_gemm
from benchmarks.workloads import gpu, launch_chain, whole_models
from benchmarks.workloads.gpu import Resize, Workload


def all_rows() -> list[Row]:
    rows = [
        Row(
            name,
            "attention" if "attention" in name and name not in gpu.INFERENCE else "workloads",
            partial(gpu.build, name),
        )
        for name in gpu.NAMES
    ]
    trained = (
        row
        for row in rows
        if row.group == "workloads" and row.name not in gpu.INFERENCE | gpu.STRUCTURED
    )
    gemms = {row.name: row.work().gemms for row in trained}
    # Decoding runs the forward of a language model's layers on a few tokens.
    layers = [gemm for gemm in gemms["llama_block_train"] if gemm.layout == "nt"]
    skinny = [gemm._replace(m=m) for m in SKINNY_ROWS for gemm in layers]
    for group, shapes in (("gemm", chain(*gemms.values())), ("skinny", skinny)):
        rows += [
            Row("{}_{}x{}x{}_{}".format(group, *gemm), group, partial(bare_gemm, gemm))
            for gemm in dict.fromkeys(shapes)
        ]
    rows += [  # torch has no autocast for meta tensors, on which work is counted
        Row(name, "models", partial(whole_models.build, name), has_counted_work=False)
        for name in whole_models.NAMES
    ]
    rows += [Row(name, "memory", partial(_memory_bound, name)) for name in MEMORY_BOUND]
    rows.append(Row("launch_chain", "launch", launch_chain.build))
    return sorted(rows, key=lambda row: list(GROUPS).index(row.group))


def _memory_bound(name: str, size: Resize) -> Workload:
    function, shapes = MEMORY_BOUND[name]
    return Workload(function, [torch.randn(*map(size, x), dtype=torch.bfloat16) for x in shapes])
