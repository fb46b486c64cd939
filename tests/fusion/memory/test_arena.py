"""The places of intermediates in one buffer."""

import itertools
import random

import pytest

from triweld.fusion.memory import arena


@pytest.mark.parametrize("most_runs", [1, arena.MOST_RUNS])
def test_tensors_that_live_together_never_share_an_address(most_runs, monkeypatch):
    monkeypatch.setattr(arena, "MOST_RUNS", most_runs)
    rng = random.Random(0)
    spans = {k: range(*sorted(rng.sample(range(101), 2))) for k in range(150)}
    sizes = {k: 64 * rng.choice([0, 1, 1, 2, 7]) for k in spans}
    size, at = arena._first_fit(spans, sizes, 100)
    assert min(at.values()) == 0
    assert size == max(at[k] + sizes[k] for k in spans)
    for a, b in itertools.combinations(filter(sizes.get, spans), 2):
        if set(spans[a]) & set(spans[b]):
            assert at[a] + sizes[a] <= at[b] or at[b] + sizes[b] <= at[a]


def test_saved_activations_are_packed_tightly_in_about_linear_work(monkeypatch):
    met, during = [], arena._Occupancy.during
    monkeypatch.setattr(
        arena._Occupancy, "during", lambda *args: met.append(during(*args)) or met[-1]
    )

    def work(layers):
        met.clear()
        spans = {k: range(k, 2 * layers - k) for k in range(layers)}
        assert arena._first_fit(spans, dict.fromkeys(spans, 64), 2 * layers)[0] == 64 * layers
        return sum(map(len, met))

    assert work(1000) < 20 * work(100)
