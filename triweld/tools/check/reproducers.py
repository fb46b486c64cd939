"""A failing case as text and tensors. The text is what gets run, so the script fails as it did."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from triweld.compiler import Options
from triweld.graph.passes.base import find_passes
from triweld.graph.text.parser import parse
from triweld.support.flags import Flags
from triweld.tools.check.comparison import Tolerance
from triweld.tools.check.sides import Sides, sides_of

_SCRIPT = '''"""A case in which Triweld and eager disagree. It raises for as long as they do."""

from pathlib import Path

import torch

import triweld as tw
{settings}

{definition}

inputs = torch.load(Path(__file__).with_name("inputs.pt"), weights_only=True)
tw.testing.assert_matches(shrunk, *inputs, {arguments})
print("Triweld agrees with eager.")
'''


@dataclass(frozen=True)
class Reproducer:
    """A case to run. `source` is a program's text, or Python that defines the function `shrunk`.

    `arguments` are those of `assert_matches`, and `lines` are where the user wrote the ops.
    """

    source: str
    is_program: bool
    inputs: Sequence[Any]
    ops: int
    lines: Sequence[str]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def sides(self, options: Options) -> Sides:
        scope: dict[str, Any] = {"torch": torch}
        if self.is_program:
            scope["shrunk"] = parse(self.source)
        else:
            exec(self.source, scope)  # torch.fx printed it, from the user's own function
        return sides_of(scope["shrunk"], self.inputs, {}, options=vars(options), **self.arguments)

    def write(self, parent: Path | None, name: str, options: Options, tolerance: Tolerance) -> Path:
        """Write the script, with its inputs beside it in a new folder, and give its path."""
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"triweld-{name}-", dir=parent))
        with (folder / "inputs.pt").open("wb") as file:
            torch.save(list(self.inputs), file)
        chosen = {"options": _plain(options), "rtol": tolerance.rtol, "atol": tolerance.atol}
        arguments = {**self.arguments, **chosen, "shrink_seconds": 0}
        text = _SCRIPT.format(
            settings="".join(f"\n{line}" for line in _settings(options)),
            definition=self._definition(),
            arguments=", ".join(f"{k}={v!r}" for k, v in arguments.items() if v not in (None, {})),
        )
        (folder / "reproduce.py").write_text(text, "utf-8")
        return folder / "reproduce.py"

    def _definition(self) -> str:
        if not self.is_program:
            return self.source
        needs_escapes = "\\" in self.source or '"""' in self.source
        text = repr(self.source) if needs_escapes else f'"""\n{self.source}"""'
        return f"shrunk = tw.parse({text})"


def _plain(options: Options) -> dict[str, Any]:
    """The options that are not the defaults, by name where they are objects."""
    given = dataclasses.replace(
        options,
        target=getattr(options.target, "name", options.target),
        device=options.device and str(options.device),
    )
    changed = {name: x for name, x in vars(given).items() if x != getattr(Options(), name)}
    names = [each.name for each in find_passes(options.passes)]
    return changed | ({"passes": names} if names else {})


def _settings(options: Options) -> list[str]:
    """Lines that restore what else decides the values."""
    own = [each.name for each in find_passes(options.passes) if not each.built_in]
    lines = [f"# Import the module that defines the pass {name!r} here." for name in own]
    if (flags := Flags.now()).tf32:
        lines.append('torch.backends.cuda.matmul.fp32_precision = "tf32"')
    if not flags.tf32_convolutions:
        lines.append("torch.backends.cudnn.allow_tf32 = False")
    if flags.fp16_accumulation:
        lines.append("torch.backends.cuda.matmul.allow_fp16_accumulation = True")
    if flags.deterministic:
        lines.append("torch.use_deterministic_algorithms(True)")
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        lines.append(f"torch.set_autocast_dtype({device!r}, {torch.get_autocast_dtype(device)})")
        lines.append(f"torch.set_autocast_enabled({device!r}, True)")
    return lines
