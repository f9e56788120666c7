"""Imports spconv and the stand-in for it side by side, and leaves `sys.modules` as it was."""

import contextlib
import functools
import importlib
import os
import sys
from unittest import mock

import pytest

import phikernels.compat

TOP = ("constants", "core", "cppconstants", "debug_utils", "tools", "utils", "pytorch")
PYTORCH = ("constants", "conv", "core", "functional", "hash", "identity", "modules", "ops", "pool", "spatial", "tables")
MODULES = ("spconv", *(f"spconv.{name}" for name in TOP), *(f"spconv.pytorch.{name}" for name in (*PYTORCH, "utils")))


def _take_out():
    return {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if name.split(".")[0] in ("spconv", "cumm", "torch_scatter")
    }


@contextlib.contextmanager
def standing_in():
    real = _take_out()
    paths = {"path": list(sys.path), "meta_path": list(sys.meta_path)}
    try:
        with mock.patch.dict(os.environ), mock.patch.multiple(sys, **paths):
            phikernels.compat.install("spconv", "torch_scatter")
            yield
    finally:
        _take_out()
        sys.modules.update(real)


def _import_tree():
    return {name: importlib.import_module(name) for name in (*MODULES, "cumm.tensorview")}


@functools.cache
def our_tree():
    with standing_in():
        return _import_tree()


def their_tree():
    pytest.importorskip("spconv.pytorch")
    return _import_tree()
