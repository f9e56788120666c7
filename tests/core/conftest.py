import importlib
import sys
import textwrap
from importlib.metadata import EntryPoint

import pytest
from core import mocks

import phikernels as phi
from phikernels.dispatcher import notices
from phikernels.registry import discovery
from phikernels.registry.tables import registry


@pytest.fixture
def scale(scratch_registry, monkeypatch):
    """The op `scale`, and the backend `acme`, with no kernel yet."""
    monkeypatch.setattr(notices, "_given", set())
    phi.register_backend(phi.Backend("acme", place="cpu", priority=20))
    return phi.define_op("scale")(mocks.scale)


@pytest.fixture
def device(scale):
    """The places `mock:N`, and the backend `mocked` on them, with no kernel yet."""
    kind = mocks.MockKind()
    phi.register_place(kind)
    phi.register_backend(phi.Backend("mocked", place="mock", priority=10))
    return kind


@pytest.fixture
def add_plugin(scale, tmp_path, monkeypatch):
    """Offers a module, given as source, as if an entry point named it."""
    plugins, names = list(discovery.plugins()), []
    monkeypatch.setattr(discovery, "_installed", lambda: plugins)
    monkeypatch.syspath_prepend(tmp_path)

    def add(name, source, *, is_entry_point=True):
        (tmp_path / f"{name}.py").write_text("import phikernels as phi\n" + textwrap.dedent(source))
        importlib.invalidate_caches()
        names.append(name)
        if is_entry_point:
            plugins.append(discovery.Plugin(name, EntryPoint(name, name, "phikernels")))
        registry.changed()

    yield add
    for name in names:
        sys.modules.pop(name, None)
