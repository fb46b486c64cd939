import pytest
import torch

import triweld.frontend  # noqa: F401  (registers the backend in a bare checkout)

torch.set_num_threads(1)  # the tests already run side by side


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
