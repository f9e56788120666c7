"""A test that fails must fail on every machine, whichever other tests ran before it."""

import importlib

from hypothesis import given, settings
from hypothesis import strategies as st


def drawn():
    seen = []
    settings(max_examples=200)(given(st.integers(0, 2**64))(lambda number: seen.append(number)))()
    return seen


def test_examples_do_not_depend_on_the_modules_that_are_imported(tmp_path, monkeypatch):
    before = drawn()
    (tmp_path / "many_constants.py").write_text(f"NUMBERS = {list(range(10**6, 10**6 + 500))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_constants")
    assert drawn() == before
