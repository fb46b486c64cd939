import pytest


@pytest.fixture(autouse=True)
def _all_native(native):
    """These tests are about CPU tensors, also on a machine with a GPU."""
