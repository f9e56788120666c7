"""A kernel that crashes or hangs costs only its own check."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing
from phikernels.registry.tables import registry


def relu(ctx, x):
    return np.maximum(x.data, 0)


def segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    while True:
        time.sleep(1)


def failing_on_matrices(fail):
    return lambda ctx, x: fail() if x.shape == (3, 17) else relu(ctx, x)


@pytest.mark.parametrize(
    ("fail", "timeout", "message"),
    [
        (segfault, 60, "it crashed the process with SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, "it crashed the process with SIGKILL"),
        (lambda: os._exit(0), 60, "it crashed the process, which exited with status 0"),
        (lambda: sys.exit(0), 60, "SystemExit: 0"),
        (hang, 2, "it hung: there was no result after 2 seconds"),
    ],
)
def test_the_case_is_named_and_saved(fail, timeout, message, acme, fault_of):
    acme("relu")(failing_on_matrices(fail))
    assert f"relu(x: float32[3, 17])\n{message}" in fault_of(timeout=timeout)
    assert multiprocessing.active_children() == []


def test_the_command_goes_on_after_a_crash_and_keeps_its_json_clean(acme, cli):
    acme("add")(lambda ctx, x, y: print("chatter") or x.data + y.data)
    acme("relu")(failing_on_matrices(segfault))
    acme("relu_grad")(lambda ctx, out, out_grad: segfault())
    acme("relu", ["float64"])(relu)
    result = cli("check", "--backend", "acme", "--json")
    assert result.exit_code == 1
    assert [each["status"] for each in json.loads(result.stdout)] == ["passed", "failed", "passed", "failed"]
    assert len(list(Path("phikernels-failures").iterdir())) == 2
    assert cli("check", "--backend", "acme", "--cases", "phikernels-failures", "--op", "relu_grad").exit_code == 1


def test_sound_kernels_share_one_child(acme, cli):
    def noting(ctx, x):
        Path(f"{os.getpid()}.pid").touch()
        return relu(ctx, x)

    acme("relu", ["float16", "float32", "float64"])(noting)
    assert cli("check", "--backend", "acme").exit_code == 0
    (noted,) = Path().glob("*.pid")
    assert noted.stem != str(os.getpid())
    assert cli("check", "--backend", "acme", "--timeout", "0").exit_code == 0
    assert Path(f"{os.getpid()}.pid").exists()


def test_a_devices_driver_is_never_started_before_the_fork(toy, cli):
    register, started_in = toy(), []
    phi.register_backend(phi.Backend("toy", place="toy", probe=lambda: started_in.append(os.getpid())))

    @register
    def needs_own_driver(ctx, x):
        assert started_in == [os.getpid()]
        return type(x.data)(np.asarray(np.maximum(x.data.memory, 0)))

    assert cli("check", "--backend", "toy").exit_code == 0
    assert started_in == []
    assert testing.checks("toy")[0].run().status == "passed"
    result = cli("check", "--backend", "toy")
    assert (result.exit_code, "this process already uses toy" in result.output) == (0, True)


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(seconds, cli):
    result = cli("check", "--timeout", seconds)
    assert (result.exit_code, "--timeout" in result.output) == (2, True)


def test_a_slow_or_crashing_oracle_is_not_blamed_on_the_kernel(acme):
    phi.define_op("copy", samples=lambda dtype: [((np.ones(3, dtype),), {})])(lambda x: x)
    acme("copy")(lambda ctx, x: x.data.copy())
    on_reference = phi.register_kernel("copy", backend="reference", dtypes="float32", override=True)
    on_reference(lambda ctx, x: time.sleep(2.5) or x.data.copy())
    assert testing.checks("acme")[0].run(timeout=2, effort=0).status == "passed"
    on_reference(lambda ctx, x: segfault())
    assert "the oracle, reference, crashed the process" in testing.checks("acme")[0].run(timeout=60).reason


def test_a_crash_is_shrunk(acme, fault_of):
    acme("relu")(lambda ctx, x: segfault() if x.ndim == 1 and x.shape[0] > 5 else relu(ctx, x))
    reason = fault_of(timeout=60)
    assert reason.startswith("relu(x: float32[6])\nit crashed the process with SIGSEGV")
    assert "it fails from 6 elements of x" in reason


def test_a_device_that_something_else_has_started_is_checked_in_this_process(toy, monkeypatch):
    toy()(lambda ctx, x: type(x.data)(np.asarray(np.maximum(x.data.memory, 0))))
    kind, started_in = type(registry.place_kinds["toy"]), os.getpid()
    upload = kind.upload
    monkeypatch.setattr(kind, "upload", lambda *arguments: upload(*arguments) if os.getpid() == started_in else 1 / 0)
    result = testing.checks("toy")[0].run(timeout=60)
    assert (result.status, "this process already uses toy" in result.omitted[-1]) == ("passed", True), result
