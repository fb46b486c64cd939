"""The pytest plugin. Until a test asks for one of its fixtures, it imports nothing but pytest.

The fixtures are ordinary parametrised ones, so a test's own `parametrize`, or a fixture of the same
name, takes their place.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch

DEVICES = ("cpu", "cuda")
USUAL_DTYPES = ("float32", "float16", "bfloat16")
DTYPES = (*USUAL_DTYPES, "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("triweld").addoption
    add(
        "--triweld-device",
        action="append",
        choices=DEVICES,
        help="a device for tw_device, which then has to be present; may be repeated",
    )
    add(
        "--triweld-dtype",
        action="append",
        choices=DTYPES,
        help=f"a dtype for tw_dtype; may be repeated (default: {', '.join(USUAL_DTYPES)})",
    )
    add("--triweld-target", help="the GPU, or cpu, that tw_assert_plan plans for (default: sm_90)")


def pytest_configure(config: pytest.Config) -> None:
    devices, dtypes = config.getoption("triweld_device"), config.getoption("triweld_dtype")

    class Parametrised:
        """Their values come from the options, so they cannot be defined any earlier."""

        @pytest.fixture(params=list(dict.fromkeys(devices or DEVICES)))
        def tw_device(self, request: pytest.FixtureRequest) -> torch.device:
            """The CPU, and then the GPU. Without one, that case is skipped unless it was named."""
            torch = importlib.import_module("torch")
            if torch.device(request.param).type == "cuda" and not torch.cuda.is_available():
                (pytest.fail if devices else pytest.skip)("torch finds no CUDA device")
            return torch.device(request.param)

        @pytest.fixture(params=list(dict.fromkeys(dtypes or USUAL_DTYPES)))
        def tw_dtype(self, request: pytest.FixtureRequest) -> torch.dtype:
            """float32, float16 and bfloat16 in turn, or those that --triweld-dtype names."""
            return getattr(importlib.import_module("torch"), request.param)

    config.pluginmanager.register(Parametrised(), "triweld-fixtures")


@pytest.fixture
def tw_assert_plan(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """tw.testing.assert_plan for one fixed GPU, so that a limit holds on every machine."""
    target = request.config.getoption("triweld_target") or "sm_90"
    return functools.partial(importlib.import_module("triweld.testing").assert_plan, target=target)
