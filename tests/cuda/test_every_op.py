"""Every op, on inputs that are already on the device."""

import contextlib
import itertools
import math
import pickle

import numpy as np
import pytest
from cuda_shim.support import capturing, no_collector
from ops.calls import EVERY_OP, seeded_calls
from ops.support import bits

import phikernels as phi

pytestmark = pytest.mark.parametrize("op", EVERY_OP)


def on_device(value):
    """Copy it, so that nothing that is cached on the device outlives the result."""
    return pickle.loads(pickle.dumps(phi.tensor(value))).to("gpu")


def strided_on_device(value):
    """Take every second element of a device buffer whose other elements are zeros."""
    tensor = on_device(value)
    if isinstance(tensor, phi.Rulebook):
        return tensor
    values = tensor.values.numpy()
    buffer = phi.tensor(np.stack([values, np.zeros_like(values)], axis=-1), place="gpu")
    return tensor.with_values(buffer.data[..., 0])


def test_strided_device_inputs_give_the_same_bits_as_host_inputs(cupy, op):
    for call in seeded_calls(op, 2):
        with phi.options(backends=["cuda"]):
            assert bits(call.map_tensors(strided_on_device).run_in_place()) == bits(call.run())


def test_a_call_that_runs_out_of_memory_frees_what_it_took(machine, op):
    (call,) = seeded_calls(op, 1)
    with phi.options(backends=["cuda"]), no_collector():
        for successes in itertools.count():
            moved = call.map_tensors(on_device)
            machine.allocations_left = successes
            with contextlib.suppress(MemoryError):
                moved.run_in_place()
            has_failed, machine.allocations_left = machine.allocations_left < 0, math.inf
            del moved
            assert machine.bytes_held == 0
            if not has_failed:
                break


def test_a_capture_is_refused_exactly_when_the_call_would_wait(machine, op):
    (call,) = seeded_calls(op, 1)
    moved = call.map_tensors(on_device)
    with phi.options(backends=["cuda"]):
        moved.run_in_place()
        machine.log.clear()
        moved.run_in_place()
        refused = pytest.raises(phi.InvalidArgumentError, match="cannot be captured")
        with capturing(machine), refused if machine.waits() else contextlib.nullcontext():
            moved.run_in_place()
