"""`file.py:name`: a function, a module or a program in a Python file, and inputs for it."""

from __future__ import annotations

import inspect
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from triweld.fusion.targets.time_model import UNKNOWN_SIZE
from triweld.graph.eager.arguments import size_name
from triweld.graph.eager.evaluate import concrete
from triweld.graph.text.parser import parse
from triweld.graph.types import TensorType
from triweld.support.errors import TriweldError, unknown
from triweld.support.files import accessing
from triweld.tools.arguments import check_size_names

EXAMPLES = "example_inputs"


def run_file(path: str, name: str) -> tuple[Any, Any]:
    """What the file calls `name`, and its example inputs if it has any. A class is instantiated."""
    with accessing(path, "read") as file:
        file.open("rb").close()
    sys.path.insert(0, str(file.resolve().parent))  # as `python file.py` would
    try:
        names = runpy.run_path(str(file), run_name=Path(path).stem)
        if name not in names:
            raise unknown(f"name in {path}:", name, (x for x in names if not x.startswith("_")))
        subject, examples = names[name], names.get(EXAMPLES)
        subject = subject() if inspect.isclass(subject) else subject
        return subject, examples() if callable(examples) else examples
    except TriweldError:
        raise
    except Exception as error:
        raise TriweldError(f"running {path} raised {type(error).__name__}: {error}") from None


def as_call(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    return tuple(examples) if isinstance(examples, list | tuple) else (examples,), {}


def parse_type(text: str) -> TensorType:
    try:
        (x,) = parse(f"def given(x: {text.strip().replace('[]', '[()]')}): return x").inputs
    except (TriweldError, ValueError):
        raise TriweldError(f"write an input like f32[8,16] or i64[batch], not {text!r}") from None
    return x.type


def drawn(types: Sequence[TensorType], sizes: Mapping[str, int], seed: int) -> tuple[Any, ...]:
    """Random inputs: normal floats, and otherwise 0 or 1, which suits indices and masks alike."""
    names = {name: UNKNOWN_SIZE for x in types for n in x.shape if (name := size_name(n))}
    check_size_names(sizes, names)
    generator = torch.Generator().manual_seed(seed)

    def draw(x: TensorType) -> torch.Tensor:
        shape = concrete(x.shape, names | dict(sizes))
        if x.dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(x.dtype)
        return torch.randint(2, shape, generator=generator).to(x.dtype)

    return tuple(map(draw, types))
