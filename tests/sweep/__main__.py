"""Checks the plans of many cases: `python -m tests.sweep FIRST_SEED END_SEED [TARGET]`."""

import argparse

from tests.sweep.cases import draw
from tests.sweep.checks import faults

parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
parser.add_argument("first", type=int, nargs="?", default=0)
parser.add_argument("end", type=int, nargs="?", default=210)
parser.add_argument("target", nargs="?", default="sm_90")
asked, failed = parser.parse_args(), 0
for seed in range(asked.first, asked.end):
    if found := faults(case := draw(seed), asked.target):
        failed += 1
        print(f"{seed}: {case}", *found, sep="\n    ", flush=True)
print(f"{failed} of {asked.end - asked.first} cases have a fault.")
raise SystemExit(int(failed > 0))
