import pytest

from triweld.compiler import variants


@pytest.fixture
def kinds(monkeypatch):
    """The kind of each kernel in the modules that have been loaded, in order."""
    found, interpreted, compiled = [], variants.interpreted, variants.Variant.compiled

    def note(module):
        found.extend(x.kernel.schedules[0].nest.kind for x in module.launches)
        return module

    def compiled_and_noted(*arguments):
        module, run = compiled(*arguments)
        return note(module), run

    monkeypatch.setattr(variants, "interpreted", lambda module: interpreted(note(module)))
    monkeypatch.setattr(variants.Variant, "compiled", compiled_and_noted)
    return found
