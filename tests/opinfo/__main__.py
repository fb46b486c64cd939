"""Run torch's OpInfo database through the backend. A run of everything writes docs/ops.md."""

import argparse
import dataclasses
import fnmatch
import json
import sys
from collections import Counter
from pathlib import Path

from tests.opinfo.check import FAILURES, STATUSES, Settings, Verdict
from tests.opinfo.page import render
from tests.opinfo.samples import INPUTS, MODES, entries, names_for
from tests.opinfo.workers import verdicts

ROOT = Path(__file__).parents[2]


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.opinfo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="entries to run, with shell wildcards (default: all)")
    add("--mode", action="append", choices=MODES, help="may be repeated (default: all)")
    add("--samples", type=int, default=Settings.samples, help="at most this many for each entry")
    add("--seed", type=int, default=Settings.seed, help="picks the samples and their values")
    add("--inputs", choices=INPUTS, default=Settings.inputs, help="which kind of samples")
    add("--dynamic", action="store_true", help="compile with dynamic=True")
    add("--captured", action="store_true", help="go through tw.capture; it needs --mode grad")
    add("--target", help="also compile every kernel for this GPU, such as sm_90")
    add("--convolution", default=Settings.convolution, help="that option of the backend")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--timeout", type=float, default=300, help="seconds for each entry")
    add("--results", type=Path, default=ROOT / "build" / "opinfo.jsonl")
    add("--resume", action="store_true", help="run only what the results lack or list as failed")
    arguments = parser.parse_args()
    if min(arguments.samples, arguments.jobs) < 1:
        parser.error("--samples and --jobs are at least 1")
    if arguments.captured and arguments.mode != ["grad"]:
        parser.error("--captured needs --mode grad")
    for pattern in arguments.names:
        if not fnmatch.filter(entries(), pattern):
            parser.error(f"no entry matches {pattern!r}")
    return arguments


def read_results(path, settings):
    """The latest verdict for each (mode, name) under these settings."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    records = [json.loads(line) for line in lines if line.endswith("}\n")]
    found = [Verdict(**r["verdict"]) for r in records if Settings(**r["settings"]) == settings]
    return {(verdict.mode, verdict.name): verdict for verdict in found}


def main():
    arguments = parse_arguments()
    settings = Settings(
        **{f.name: getattr(arguments, f.name) for f in dataclasses.fields(Settings)}
    )
    modes, path = arguments.mode or list(MODES), arguments.results
    tasks = [
        (mode, name)
        for mode in modes
        for name in names_for(mode)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.names or ["*"])
    ]
    results = read_results(path, settings) if arguments.resume else {}
    missing = [task for task in tasks if task not in results or results[task].status in FAILURES]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a" if arguments.resume else "w", buffering=1) as file:
        for verdict in verdicts(missing, settings, arguments.jobs, arguments.timeout):
            results[verdict.mode, verdict.name] = verdict
            record = {"settings": settings, "verdict": verdict}
            file.write(json.dumps(record, default=dataclasses.asdict) + "\n")
            detail = verdict.detail or " ".join(verdict.fallbacks)
            print(verdict.mode, verdict.name, verdict.status, detail, flush=True)
    chosen = [results[task] for task in tasks]
    for mode in modes:
        totals = Counter(verdict.status for verdict in chosen if verdict.mode == mode)
        print(f"{mode}:", ", ".join(f"{totals[status]} {status}" for status in STATUSES))
    is_plain = settings == Settings(settings.samples, settings.seed)
    if is_plain and not arguments.names and set(modes) == set(MODES):
        (ROOT / "docs" / "ops.md").write_text(render(results, settings), encoding="utf-8")
    return int(any(verdict.status in FAILURES for verdict in chosen))


if __name__ == "__main__":
    sys.exit(main())
