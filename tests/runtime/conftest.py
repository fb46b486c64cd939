import pytest
import torch

from benchmarks import stub_driver
from tests.runtime.emulated_gpu import EmulatedGpu


@pytest.fixture
def gpu():
    """CPU tensors take the path of CUDA tensors."""
    if torch.cuda.is_available():
        pytest.skip("the stub driver would hide the real one")
    with stub_driver.installed(EmulatedGpu) as emulated:
        yield emulated
    emulated.unplug()
    assert not emulated.failures


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIWELD_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder
