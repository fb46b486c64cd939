"""The long form: `python -m tests.random_programs --count 5000`."""

import argparse
import itertools
import time

import torch

import triweld.frontend  # noqa: F401  (registers the backend in a bare checkout)
from tests.random_programs.campaign import Campaign
from tests.random_programs.check import ENGINES
from tests.random_programs.rules import every_rule
from tests.random_programs.strategies import WEIGHTS

ROUND = 100


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with eager.")
    steps = {step.__name__: step for step in WEIGHTS}
    add = parser.add_argument
    add("--count", type=int, default=5000, help="programs that have to pass")
    add("--seed", type=int, default=0, help=f"of the first {ROUND}; the next take the next seed")
    add("--torch", type=int, default=5, help="the percentage that go through torch.compile")
    add("--gpu-every", type=int, default=50, help="one in so many is compiled and launched")
    add("--only", choices=steps, metavar="STEP", help=f"end each program in: {', '.join(steps)}")
    add("--keep-going", action="store_true", help="print each failure, unshrunk, and go on")
    add("--engine", choices=ENGINES, default="checked", help="what runs CPU tensors")
    options = parser.parse_args()
    only = steps.get(options.only)
    torch.set_num_threads(2 if options.engine == "native" else 1)
    campaign = Campaign(options.gpu_every, options.keep_going, options.engine)
    start = time.process_time()
    for seed in itertools.count(options.seed):
        for frontend, share in (("builder", 100 - options.torch), ("torch", options.torch)):
            if share:
                campaign.run(frontend, share * ROUND // 100, seed, only)
        print(f"seed {seed}: {campaign.counts['passed']} passed", flush=True)
        if campaign.counts["passed"] + campaign.counts["failed"] >= options.count:
            break
    print(f"\n{time.process_time() - start:.0f} s of processor time")
    for fact, count in campaign.counts.most_common():
        print(f"{count:6}  {fact}")
    print("\nPrograms in which each rule fired:")
    for rule in sorted(every_rule(), key=lambda rule: (-campaign.fired[rule], rule)):
        print(f"{campaign.fired[rule]:6}  {rule}")
    return campaign.counts["failed"] > 0


raise SystemExit(main())
