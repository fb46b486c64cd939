"""Who runs beside whom, in real processes. The pool's clock moves only when a test moves it."""

import functools
import itertools
import math
import os
from types import SimpleNamespace

import pytest

from benchmarks.harness import pool
from benchmarks.harness.pool import Job, Limits, Pool
from benchmarks.harness.turns import State
from tests.benchmarks import pool_jobs

CORES = sorted(os.sched_getaffinity(0))[:2]
pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")


def pool_of(jobs, folder, **limits):
    limits = {"device_bytes": math.inf, "job_seconds": 60, "deadline": math.inf} | limits
    made = Pool(pool_jobs.__name__, folder / "log", "forkserver", Limits(CORES, **limits))
    made.queue += jobs
    return made


def events_of(claims, folder, beside, **limits):
    path = folder / "events"
    jobs = [
        Job(functools.partial(pool_jobs.trial, path, str(name), beside), claim)
        for name, claim in enumerate(claims)
    ]
    found = [found for _, found in pool_of(jobs, folder, **limits).run()]
    assert sorted(found, key=str) == [{"name": str(name)} for name in range(len(claims))]
    return [line.split(maxsplit=1) for line in path.read_text().splitlines()]


def waves(events):
    """The jobs that start between one round of timing and the next."""
    told = [(name, what) for name, what in events if what.startswith(("starts", "times"))]
    stretches = itertools.groupby(told, lambda event: event[1] != "times")
    return [sorted(name for name, _ in stretch) for starts, stretch in stretches if starts]


def test_jobs_compile_side_by_side_and_each_is_timed_with_all_others_waiting(tmp_path):
    events = events_of([0] * 6, tmp_path, beside=2)
    assert waves(events) == [["0", "1", "2", "3"], ["4", "5"]]
    assert {what for _, what in events[:2]} == {f"starts {core}" for core in CORES}
    for position, (name, what) in enumerate(events):
        if what == "times":
            assert events[position + 1 : position + 3] == [[name, "has times"], [name, "drains"]]
            latest = dict(events[:position])  # a job's last word is "drains" if it is waiting
            busy = {other for other, said in latest.items() if said != "drains"}
            assert not busy & {other for other, _ in events[position:]}
    tuning = [what for _, what in events if "tunes" in what]
    assert tuning == ["tunes", "has tunes"] * 6


def test_a_wave_fits_the_devices_memory_and_a_job_that_does_not_runs_alone(tmp_path):
    events = events_of([4, 4, 4, math.inf, 1], tmp_path, beside=1, device_bytes=10)
    assert waves(events) == [["0", "1"], ["2"], ["3"], ["4"]]


@pytest.fixture
def clock(monkeypatch):
    """`clock.on_listening` is called whenever the pool begins to wait for its workers."""
    clock, wait = SimpleNamespace(now=0.0), pool.wait
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pool, "wait", lambda *args: clock.on_listening() or wait(args[0], 0.02))
    return clock


def test_a_job_that_dies_raises_or_hangs_with_the_machine_costs_only_itself(tmp_path, clock):
    troubles = ["dies", "raises", "hangs", None]
    jobs = [Job(functools.partial(pool_jobs.troubled, each)) for each in troubles]
    running = pool_of(jobs, tmp_path)

    def age_the_hanging_job():
        clock.now += 61 * any(x.job is jobs[2] for x in running._those(State.HAS_MACHINE))

    clock.on_listening = age_the_hanging_job
    died, raised, hung, fine = map(dict(running.run()).get, jobs)
    assert "ended with code -9" in died["failed"] and raised["failed"] == "MemoryError: no room"
    assert hung["unfinished"] == "over 60 s" and fine.keys() == {"pid", "timed"}
    assert (tmp_path / "log").read_text() == "noise\n"
    assert not any(os.path.exists(f"/proc/{x['pid']}") for x in (died, raised, hung, fine))


def test_near_the_deadline_what_has_compiled_is_timed_and_the_rest_is_dropped(tmp_path, clock):
    ready = Job(functools.partial(pool_jobs.troubled, None), 1)
    slow, late = (Job(pool_jobs.compiles_for_ever, 1) for _ in range(2))
    running = pool_of([ready, slow, late], tmp_path, device_bytes=2, deadline=10)

    def near_the_deadline():
        clock.now = 9 if running._those(State.WANTS_MACHINE) else clock.now

    clock.on_listening = near_the_deadline
    found = dict(running.run())
    assert found[ready]["timed"] and found[slow] == {"unfinished": "the run's time was up"}
    assert list(running.queue) == [late]
