import contextlib

import pytest

from tests.helpers import DEVICE
from tests.ptx.engine import simulating

ENGINES = ["checked", "native", "sm_80", "sm_90"] if DEVICE.type == "cpu" else ["cuda"]


@pytest.fixture(params=ENGINES)
def every_engine(request, monkeypatch):
    """With the PTX simulator for each of the two GPUs."""
    monkeypatch.setenv("TRIWELD_CHECKED", str(int(request.param != "native")))
    with simulating(request.param) if "sm_" in request.param else contextlib.nullcontext():
        yield request.param
