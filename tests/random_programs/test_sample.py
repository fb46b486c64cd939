"""The quick form: a seeded sample, and proof that it would notice a fault."""

import pytest

from tests.helpers import DEVICE
from tests.random_programs.campaign import Campaign

SCALE = 1 if DEVICE.type == "cpu" else 4  # a GPU has to compile every kernel


@pytest.mark.parametrize("seed", range(3))
def test_through_the_builder(seed):
    Campaign(gpu_every=20).run("builder", 24 // SCALE, seed)
