"""Running torch code in fp64, whatever dtypes it names. That is the yardstick for rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from triweld.graph.eager.evaluate import run_program
from triweld.graph.passes.cleanup import dce
from triweld.graph.program import Program
from triweld.support.compat.of_torch import scaled_mm, tree_map

_CASTS = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)


class InFp64(TorchFunctionMode):
    """A mode in which each float tensor and dtype that enters or leaves an op becomes fp64.

    fp8 stays, since rounding to it is what a quantised model means.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        function = _scaled_mm if function is scaled_mm else function
        result = (torch.Tensor.double if function in _CASTS else function)(*args, **kwargs)
        return _widened(result)


def _widened(item: Any) -> Any:
    if isinstance(item, torch.dtype) and _is_widened(item):
        return torch.float64
    return item.double() if isinstance(item, torch.Tensor) and _is_widened(item.dtype) else item


def _is_widened(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _scaled_mm(
    x: Any, y: Any, scale_a: Any, scale_b: Any, bias: Any = None, *rest: Any, **options: Any
) -> torch.Tensor:
    return x.double() @ y.double() * scale_a * scale_b + (0 if bias is None else bias)


def run_in_fp64(
    program: Program, arguments: Sequence[Any], sizes: Mapping[str, int], device: torch.device
) -> list[torch.Tensor]:
    """Evaluate in fp64. `arguments` are widened in place, so that they show what is written."""
    widen_in_place(arguments)
    with InFp64():
        return run_program(dce(program), arguments, sizes, device)


def widen_in_place(items: Iterable[Any]) -> None:
    """Make float tensors fp64, with their strides, and sharing storage as they did."""
    storages: dict[tuple[torch.UntypedStorage, torch.dtype], torch.Tensor] = {}
    for x in dict.fromkeys(filter(torch.is_tensor, items)):
        if _is_widened(x.dtype) and x.layout == torch.strided:
            if (key := (x.untyped_storage(), x.dtype)) not in storages:
                storages[key] = x.new_empty(0).set_(x.untyped_storage()).double()
            x.data = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
