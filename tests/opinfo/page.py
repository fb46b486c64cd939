"""The support table, docs/ops.md."""

import textwrap
from collections import Counter, defaultdict

import torch
import triton

from tests.helpers import DEVICE
from tests.opinfo.check import FAILURES, STATUSES
from tests.opinfo.exceptions import RANDOM, TORCH_FAULTS, UNDEFINED
from tests.opinfo.samples import MODES, entries
from triweld.runtime.interpreter.checking import is_checked

_HEADINGS = {status: status for status in STATUSES} | {
    "eager": "graph break",
    "torch": "torch's fault",
}

_UNCHECKED = "Values that are random or undefined are not compared"

_PAGE = """\
# Supported ops

An op that has no kernel still runs: torch computes it, and the ops around it are fused. For your
own model, see `tw.explain(model, *inputs).fallbacks`.

These are the results for the {entries} entries of torch's OpInfo database.
`make opinfo ARGS="--samples {samples} --seed {seed}"` wrote them,
with torch {torch} and Triton {triton} on {device}.

{totals}

An entry counts under its worst sample. *Kernels*, *library* and *fallback* all agree with eager.
After a *graph break* Triweld sees the op in part or not at all, and it is *torch's fault* if
`backend="aot_eager"` differs from eager too.

Values, types, updated inputs, strides and aliasing are compared, and in `grad` modes the gradients.
fp32 and complex64 have to be within 2e-5, and bf16 within one unit in the last place plus 1e-5.
Failing that, a float may be as far from a run in fp64, plus twice eager's largest error.

{unchecked}

## Exceptions

{faults}

These differences are known on other inputs:

{corners}

## Entries that are not all kernels

All other entries run as kernels alone, in each mode that eager supports on this device.
The samples are small. torch still factors and solves matrices from 6 by 6 on or with symbolic
sides, and does the check that raises for a singular one. It also runs `pdist` from 8 coordinates
on, `nonzero_static` for over 1,024 places, and antialiasing with symbolic sizes or over 32 taps.

{partial}
"""


def _table(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _totals(verdicts):
    rows = []
    for mode in MODES:
        own = [verdict for verdict in verdicts if verdict.mode == mode]
        counts = Counter(verdict.status for verdict in own)
        samples = sum(verdict.samples for verdict in own)
        rows.append([mode, len(own), samples, *(counts[status] for status in STATUSES)])
    return _table(["mode", "entries", "samples", *map(_HEADINGS.get, STATUSES)], rows)


def _faults(verdicts):
    rows = [
        [f"`{v.name}`", v.mode, _HEADINGS[v.status], _cause(v)]
        for v in sorted(verdicts, key=lambda verdict: verdict.name)
        if v.status in ("torch", *FAILURES)
    ]
    if not rows:
        return "No entry gives a wrong result or crashes on these samples."
    return _table(["entry", "mode", "status", "cause"], rows)


def _cause(verdict):
    known = TORCH_FAULTS.get(verdict.name) if verdict.status == "torch" else None
    return known or f"`{verdict.detail.replace('|', '/').replace('`', '')}`"


def _items(groups):
    """A Markdown list with an item for each label, which names that label's entries."""
    items = (
        f"- {label}: {', '.join(f'`{name}`' for name in names)}" for label, names in groups.items()
    )
    return "\n".join(
        textwrap.fill(item, 120, subsequent_indent="  ", break_long_words=False) for item in items
    )


def _corners():
    by_cause = defaultdict(list)
    for name, cause in TORCH_FAULTS.items():
        by_cause[cause].append(name)
    return _items(by_cause)


def _partial(results):
    """The entries under each status but the best, with the modes if it does not hold in all."""
    groups = defaultdict(list)
    for name in sorted(entries(), key=str.lower):
        found = {mode: results[mode, name].status for mode in MODES if (mode, name) in results}
        for status in set(found.values()) - {"kernels"}:
            modes = [mode for mode in found if found[mode] == status]
            # Whether the library is called varies with the samples, so its modes say little.
            is_everywhere = status == "library" or len(modes) == len(found)
            groups[STATUSES.index(status), "" if is_everywhere else ", ".join(modes)].append(name)
    return _items(
        {
            f"**{_HEADINGS[STATUSES[rank]].capitalize()}**{modes and f' in {modes}'}": names
            for (rank, modes), names in sorted(groups.items())
        }
    )


def render(results, settings):
    """`results` holds a verdict for every (mode, name)."""
    is_gpu = DEVICE.type == "cuda"
    engine = "under Triton's interpreter" if is_checked() else "as machine code"
    return _PAGE.format(
        entries=len(entries()),
        samples=settings.samples,
        seed=settings.seed,
        torch=torch.__version__.partition("+")[0],
        triton=triton.__version__,
        device=torch.cuda.get_device_name() if is_gpu else f"a CPU, {engine}",
        totals=_totals(results.values()),
        faults=_faults(results.values()),
        corners=_corners(),
        unchecked=_items({_UNCHECKED: sorted(RANDOM | UNDEFINED)}),
        partial=_partial(results),
    )
