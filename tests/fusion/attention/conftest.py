import pytest

from triweld.compiler import planner


@pytest.fixture
def kinds(monkeypatch):
    """The kind of each kernel in the modules that have been loaded, in order."""
    found, plan_of = [], planner.plan_of

    def noted(module):
        found.extend(x.kernel.schedules[0].nest.kind for x in module.launches)
        return plan_of(module)

    monkeypatch.setattr(planner, "plan_of", noted)
    return found
