"""Each plain form against `reference`, and the forms of a plugin's ops."""

import pytest
import torch
from deploy import routes

import phikernels as phi
import phikernels.torch as pt
from phikernels.testing import checks
from phikernels.torch.plain.forms import forms


@pytest.mark.parametrize("op", [op.name for op in forms])
def test_a_form_agrees_with_reference_on_the_samples(op, scratch_registry):
    chosen = [each for each in checks(pt.register_plain_backend(), op) if each.key.dtype.name in ("float32", "int64")]
    assert chosen
    for check in chosen:
        check(effort=0)


@pytest.fixture
def doubling(scratch_registry):
    @phi.define_op("deploy_test.scale", samples=lambda dtype: [([torch.arange(3).numpy().astype(dtype)], {})])
    def scale(x: phi.Meta, *, factor: float = 2.0) -> phi.Meta:
        return x

    @phi.register_kernel("deploy_test.scale", backend="reference", dtypes=["float32"])
    def kernel(ctx, x, *, factor):
        return x.data * factor

    return routes.Calling(lambda x: (pt.deploy_test.scale(x),))


@pytest.mark.parametrize("route", routes.ROUTES)
def test_an_op_leaves_python_once_it_has_a_form(route, doubling):
    with pytest.raises(Exception, match=r"deploy_test\.scale has no form in plain torch ops"):
        route(doubling, (torch.ones(3),), ["n"])
    pt.register_plain_form("deploy_test.scale")(lambda x, *, factor: x * factor)
    assert route(doubling, (torch.ones(3),), ["n"])(torch.tensor([1.0, 4.0]))[0].tolist() == [2, 8]


def test_the_kit_finds_a_wrong_form(doubling):
    pt.register_plain_form("deploy_test.scale")(lambda x, *, factor: x + factor)
    (check,) = checks(pt.register_plain_backend(), "deploy_test.scale")
    assert "failed" in str(check.run(effort=0).status)


def test_portable_takes_only_an_exported_program():
    with pytest.raises(phi.InvalidArgumentError, match=r"result of torch\.export\.export, got Linear"):
        pt.portable(torch.nn.Linear(1, 1))
