"""The support table, docs/ops.md."""

import textwrap
from collections import Counter

import torch
import triton

from tests.helpers import DEVICE
from tests.opinfo.check import FAILURES, STATUSES
from tests.opinfo.exceptions import CORNERS, RANDOM, TORCH_FAULTS, UNDEFINED
from tests.opinfo.samples import MODES, entries
from triweld.runtime.interpreter.checking import is_checked

# Each status's heading, and what it means.
_STATUSES = {
    "kernels": ("kernels", "One graph, run as Triton kernels and views."),
    "library": (
        "library",
        "The same, with a library call: attention, `sort`, `topk` or an assert.",
    ),
    "fallback": ("fallback", "One graph, in which torch runs at least one op."),
    "eager": (
        "graph break",
        "Dynamo breaks the graph, so Triweld sees the op in part or not at all.",
    ),
    "no samples": ("no samples", "Eager runs none of the samples on this device."),
    "torch": ("torch's fault", 'Differs from eager, and so does `backend="aot_eager"`.'),
    "wrong": ("wrong", "Differs from eager where `aot_eager` does not."),
    "crash": ("crash", "Raises, hangs or ends the process where `aot_eager` does not."),
}

_PAGE = """\
# Supported ops

An op that Triweld cannot lower still runs: torch computes it, and the ops around it are fused. This
page says which ops do which, for the {entries} entries of torch's OpInfo database (`op_db`). To ask
about your own model, use `tw.explain(model, *inputs).fallbacks`.

The page is written by `make opinfo ARGS="--samples {samples} --seed {seed}"`,
here with torch {torch} and Triton {triton} on {device}.

## Totals

{totals}

Each mode has the entries that eager supports in it. An entry counts under its worst sample, and all
in the first three columns agree with eager.

{legend}

## Method

Up to {samples} samples of each entry, picked by the seed, go through `torch.compile` with the
Triweld backend and are compared with eager: structure, dtypes, shapes, values and mutated inputs.
Output strides and aliasing of inputs are compared wherever `aot_eager` has eager's. The `grad` mode
runs in fp32 and also compares each input's gradient for a random upstream gradient.

Integers and bools have to be equal. fp32 has to be within 2e-5 (relative plus absolute), and bf16
within one unit in the last place plus 1e-5. A float outside that is held against an fp64 run
instead, where it may be off by the same tolerance plus twice eager's largest error in that tensor.

| Option of `python -m tests.opinfo` | Effect |
|---|---|
| `softmax 'nn.functional.*'` | Runs only these entries. |
| `--mode bf16` | Runs only this mode; may be repeated. |
| `--samples N`, `--seed N` | How many samples of each entry, and which. |
| `--inputs permuted` | Transposed and channels-last inputs. |
| `--inputs reference` | torch's harder samples: NaN, infinities, mixed dtypes, scalars. |
| `--dynamic` | Compiles with `dynamic=True`. |
| `--target sm_90` | Also compiles every kernel for that GPU, which need not be present. |
| `--jobs N` | Worker processes. One that crashes or hangs costs only its entry. |
| `--resume` | Runs only what `build/opinfo.jsonl` lacks or lists as failed. |

Only a run of all entries and modes on plain, static inputs rewrites this page. `make test` runs a
seeded slice.

## Exceptions

{faults}

These differences are known on other inputs than the samples above.

{corners}

For these entries only dtypes, shapes and strides are compared. A compiled graph follows
`torch.manual_seed` but draws other numbers than eager; samples that draw none are compared in full.

{unchecked}

## Entries with a fallback or a graph break

A dash means that eager does not support the mode.

{partial}

## Entries with no fallback in any mode

Those marked † make a planned library call.

{whole}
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
    return _table(["mode", "entries", "samples", *(_STATUSES[s][0] for s in STATUSES)], rows)


def _faults(verdicts):
    rows = [
        [f"`{v.name}`", v.mode, _STATUSES[v.status][0], _cause(v)]
        for v in sorted(verdicts, key=lambda verdict: verdict.name)
        if v.status in ("torch", *FAILURES)
    ]
    if not rows:
        return "No entry gives a wrong result or crashes on these samples."
    return _table(["entry", "mode", "status", "cause"], rows)


def _cause(verdict):
    known = TORCH_FAULTS.get(verdict.name) if verdict.status == "torch" else None
    return known or f"`{verdict.detail.replace('|', '/').replace('`', '')}`"


def _causes(causes):
    return _table(["entry", "cause"], [[f"`{name}`", causes[name]] for name in sorted(causes)])


def _left_to_torch(verdicts):
    names = {name for verdict in verdicts for name in verdict.fallbacks}
    short = sorted({name.split(".")[1] if "." in name else name for name in names})
    return ", ".join([f"`{name}`" for name in short[:3]] + ["…"] * (len(short) > 3))


def render(results, settings):
    """`results` holds a verdict for every (mode, name)."""
    partial, whole = [], []
    for name in sorted(entries(), key=str.lower):
        row = [results.get((mode, name)) for mode in MODES]
        statuses = {verdict.status for verdict in row if verdict}
        if statuses - {"kernels", "library"}:
            cells = [_STATUSES[verdict.status][0] if verdict else "-" for verdict in row]
            partial.append([f"`{name}`", *cells, _left_to_torch(filter(None, row))])
        elif statuses:
            whole.append(f"`{name}`" + "†" * ("library" in statuses))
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
        legend=_table(["status", "meaning"], _STATUSES.values()),
        faults=_faults(results.values()),
        corners=_causes(CORNERS),
        unchecked=_causes(RANDOM | UNDEFINED),
        partial=_table(["entry", *MODES, "left to torch"], partial),
        whole=textwrap.fill(", ".join(whole), 100, break_long_words=False),
    )
