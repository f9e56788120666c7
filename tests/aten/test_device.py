"""`use_device` changes torch for the rest of the process, so its tests are in on_device.py and run in children."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from aten import chips

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch import internals

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("place", ["scaffold", "four methods"])
def test_on_device(place):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_device.py")]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"CHIP": place}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize("name", ["cpu", "xla", "nn", "chip2"])
def test_a_name_that_torch_cannot_take_is_refused(name):
    if name != "cpu":
        phi.register_place(type("Named", (chips.FourMethods,), {"name": name})())
    with pytest.raises(phi.InvalidArgumentError, match=f"{name} cannot name a new device"):
        pt.use_device(name)
    assert internals.extra_device_name() is None


@pytest.mark.usefixtures("scratch_registry")
def test_a_torch_that_is_too_old_is_named(monkeypatch):
    phi.register_place(chips.FourMethods())
    monkeypatch.delattr("torch.utils.backend_registration._setup_privateuseone_for_python_backend")
    with pytest.raises(phi.BackendUnavailableError, match="is too old"):
        pt.use_device("chip")
