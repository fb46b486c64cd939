import pytest

from triweld.compiler import executable


@pytest.fixture
def kinds(monkeypatch):
    """The kind of each kernel in the modules that have been loaded, in order."""
    found, plan_of = [], executable.plan_of

    def noted(module):
        found.extend(x.kernel.schedules[0].nest.kind for x in module.launches)
        return plan_of(module)

    monkeypatch.setattr(executable, "plan_of", noted)
    return found
