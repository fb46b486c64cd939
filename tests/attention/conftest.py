import pytest

from triweld.runtime import variants


@pytest.fixture
def kinds(monkeypatch):
    """The kind of each kernel in the modules that have been generated, in order."""
    found, generate = [], variants.generate_module

    def watched(*arguments):
        module = generate(*arguments)
        found.extend(x.kernel.schedules[0].analysis.nest.kind for x in module.launches)
        return module

    monkeypatch.setattr(variants, "generate_module", watched)
    return found
