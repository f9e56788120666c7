"""The samples stand for the pickles on users' disks, so they are never rewritten."""

import pickle
from pathlib import Path

import pytest
from core.mocks import run_python
from core.stored_objects import objects
from core.test_pickles import without_plugins

from phikernels import testing


def test_the_objects_that_the_second_release_pickled_open():
    stored, fresh = pickle.loads((Path(__file__).parent / "objects-0.2.pickle").read_bytes()), objects()
    for name in ("error", "kernel", "explanation", "refusal"):
        old, new = stored.pop(name), fresh[name]
        assert (type(old), without_plugins(old)) == (type(new), without_plugins(new))
    assert stored.pop("record").key == fresh["key"]
    assert stored == {name: fresh[name] for name in stored}


@pytest.mark.parametrize(("module", "name"), [("scans", "read_points"), ("scenes", "street_scene")])
def test_a_pickled_data_set_still_finds_its_function(module, name):
    assert pickle.loads(f"cphikernels.testing.{module}\n{name}\n.".encode()) is getattr(testing, name)


def test_an_old_module_path_exists_only_once_a_pickle_has_asked_for_it():
    source = """
        import pickle, sys, phikernels as phi
        print("phikernels.layouts" in sys.modules, pickle.loads(b"cphikernels.layouts\\nLayout\\n.") is phi.Layout)
    """
    assert run_python(source) == "False True"
