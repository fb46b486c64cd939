"""The plugin in other people's test suites, from a bare checkout."""

import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["pytester"]
PLUGIN = "-p", "triweld.pytest_plugin"
HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def run(*arguments):
        """Each test's outcome. Unlike pytester's own runs, it leaves imported modules loaded."""
        outcomes = {}

        class Recorder:
            def pytest_runtest_logreport(self, report):
                if report.when == "call" or not report.passed:
                    outcomes[report.nodeid.split("::")[1]] = report.outcome

        pytest.main([*PLUGIN, "--import-mode=importlib", *arguments], plugins=[Recorder()])
        return outcomes

    return run


def test_an_unrelated_run_imports_no_torch_and_keeps_its_own_names(pytester, run):
    pytester.makeconftest("""
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--device")
            parser.addoption("--dtype")

        @pytest.fixture
        def device(request):
            return request.config.getoption("device")
    """)
    pytester.makepyfile("""
        import sys

        def test_unrelated(device, pytestconfig):
            assert device == "mine" and pytestconfig.pluginmanager.has_plugin("triweld-fixtures")
            assert not {"torch", "triton", "numpy", "triweld.api"} & sys.modules.keys()
    """)
    pytester.runpytest_subprocess(*PLUGIN, "--device=mine", "-Werror").assert_outcomes(passed=1)


def test_devices_and_dtypes_follow_the_options(pytester, run):
    pytester.makepyfile(test_grid="""
        import torch

        def test_it(tw_device, tw_dtype, request):
            x = torch.ones(1, dtype=tw_dtype, device=tw_device)
            assert request.node.callspec.id == f"{x.device.type}-{str(x.dtype)[6:]}"
    """)  # fmt: skip
    assert run() == {
        f"test_it[{device}-{dtype}]": "passed" if device == "cpu" or HAS_GPU else "skipped"
        for device in ("cpu", "cuda")
        for dtype in ("float32", "float16", "bfloat16")
    }
    assert run("--triweld-device=cuda", "--triweld-dtype=int8", "--triweld-dtype=int8") == {
        "test_it[cuda-int8]": "passed" if HAS_GPU else "failed"
    }


def test_a_users_own_parametrisation_or_fixture_wins(pytester, run):
    pytester.makepyfile(test_own="""
        import pytest
        import torch

        @pytest.fixture
        def tw_device():
            return "mine"

        @pytest.mark.parametrize("tw_dtype", [torch.int32], ids=str)
        def test_it(tw_device, tw_dtype):
            assert (tw_device, tw_dtype) == ("mine", torch.int32)
    """)  # fmt: skip
    assert run() == {"test_it[torch.int32]": "passed"}


def test_a_failed_plan_points_at_the_users_line(pytester, run, capsys):
    pytester.makepyfile(test_plans="""
        import torch

        CASE = lambda x: (x @ x).tanh() @ x, torch.empty(64, 64, device="meta")

        def test_enough(tw_assert_plan):
            assert tw_assert_plan(*CASE, max_launches=2).target.name == "sm_80"

        def test_too_few(tw_assert_plan):
            tw_assert_plan(*CASE, max_launches=1)
    """)  # fmt: skip
    assert run("--triweld-target=sm_80") == {"test_enough": "passed", "test_too_few": "failed"}
    printed = capsys.readouterr().out
    assert "2 launches, but at most 1 may be" in printed
    assert "test_plans.py:9: AssertionError" in printed and "torch.__trace" not in printed
