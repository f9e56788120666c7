"""A kernel that declines the samples gets larger and rounder inputs, and what stays unchecked is reported."""

import json
import math

import numpy as np
import pytest

from phikernels import testing


def only(accepts):
    return lambda *metas, **attrs: None if accepts(*metas) else "not this size"


@pytest.mark.parametrize(
    ("op", "layout", "accepts"),
    [
        ("relu", "any", lambda x: math.prod(x.shape) >= 2**20),
        ("relu", "any", lambda x: x.ndim == 2 and x.shape[0] % 256 == 0 and x.shape[1] == 128),
        # An empty sample is a multiple of everything.
        ("relu", "any", lambda x: math.prod(x.shape) % 1024 == 0),
        ("relu_grad", "any", lambda out, out_grad: math.prod(out.shape) >= 2**16),
        ("graph_send_recv", "any", lambda x, src, dst: src.shape[0] >= 2**14 and x.shape[1:] == (64,)),
        ("sequence_pool", "ragged", lambda x: x.shape[0] >= 2**14),
        ("sparse_conv3d", "sparse_coo", lambda x, kernel: x.shape[-1] == kernel.shape[-1] == 128),
        ("sparse_maxpool", "sparse_coo", lambda x: x.nnz > 10_000),
    ],
)
@pytest.mark.parametrize("is_right", [True, False])
def test_a_kernel_for_large_or_round_inputs_is_really_run(op, layout, accepts, is_right, acme, on_reference):
    @acme(op, layout=layout, supports=only(accepts))
    def kernel(ctx, *tensors, **attrs):
        outputs = on_reference(op, *tensors, **attrs)
        if not is_right:
            (outputs[0] if isinstance(outputs, tuple) else outputs).data[...] = 0
        return outputs

    result = testing.checks("acme")[0].run(effort=0)
    assert (result.status, "expected" in result.reason) == ("passed" if is_right else "failed", not is_right)


def test_a_pass_on_empty_inputs_alone_is_no_pass(acme):
    acme("relu", supports=only(lambda x: 0 in x.shape))(lambda ctx, x: np.zeros(x.shape, x.dtype))
    result = testing.checks("acme")[0].run()
    assert (result.status, result.reason) == ("unchecked", "it passed only on calls with no elements")


def test_strict_fails_on_what_stayed_unchecked(acme, cli):
    acme("relu")(lambda ctx, x: np.maximum(x.data, 0))
    assert cli("check", "--backend", "acme", "--strict").exit_code == 0
    acme("add", variant="odd", supports=only(lambda x, y: x.shape == (777,)))(lambda ctx, x, y: x.data - y.data)
    lenient, strict = (cli("check", "--backend", "acme", *flags) for flags in ([], ["--strict", "--json"]))
    assert (lenient.exit_code, strict.exit_code) == (0, 1)
    assert "1 kernel stayed unchecked" in lenient.output
    assert "  add (acme, any, float32), variant odd" in strict.stderr
    found = [(each["op"], each["variant"], each["status"]) for each in json.loads(strict.stdout)]
    assert found == [("add", "odd", "declined"), ("relu", None, "passed")]


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (0, "failed")])
def test_an_overridden_kernel_is_checked_on_the_calls_that_fall_to_it(factor, status, acme):
    acme("relu")(lambda ctx, x: np.maximum(x.data, 0) * np.float32(factor))

    @acme("relu", override=True, supports=only(lambda x: x.ndim == 2))
    def for_matrices(ctx, x):
        return np.maximum(x.data, 0)

    result = testing.checks("acme")[0].run()
    assert (result.status, "in a kernel that it overrides" in result.reason) == (status, not factor)


def test_a_kernel_with_no_case_file_is_not_shown_as_absent(cli):
    np.savez("relu.npz", meta=json.dumps({"op": "relu"}), in_x=np.ones(2, "float32"))
    np.savez("mode.npz", meta=json.dumps({"op": "mode"}), in_x=np.ones(2, "float64"))
    output = cli("check", "--backend", "reference", "--cases", ".", "--timeout", 0).output
    assert (output.count("no case"), output.count("not registered")) == (2, 0)
