import functools
import inspect

import numpy as np
import pytest
from core import mocks
from core.mocks import X, register, scale_kernel, server

import phikernels as phi

pytestmark = pytest.mark.usefixtures("scale")


def zeros_kernel(ctx, x, *, factor):
    return ctx.zeros(x.shape, x.dtype)


def result():
    return phi.dispatch("scale", X, factor=2).numpy().tolist()


def test_a_new_op_is_called_like_a_built_in(scale):
    assert register(scale_kernel) is scale_kernel
    assert scale(X, factor=2).numpy().tolist() == phi.ops.scale(x=[*X], factor=2).numpy().tolist() == [2, 4]
    assert (inspect.signature(scale), scale.__doc__) == (inspect.signature(mocks.scale), mocks.scale.__doc__)
    assert "scale" in dir(phi.ops)


@pytest.mark.parametrize("dtypes", [["float32"], "float32", np.float32, np.dtype("float32"), iter([np.float32])])
def test_dtypes_are_one_or_several(dtypes):
    register(scale_kernel, dtypes=dtypes)
    assert [kernel.key for kernel in phi.kernels("scale")] == [
        phi.KernelKey("scale", "acme", phi.Layout.ANY, "float32")
    ]


def test_kernels_are_listed_by_any_part_of_their_key():
    register(scale_kernel, dtypes=["float64", "float32"])
    register(zeros_kernel, layout="ragged")
    assert [str(kernel.key) for kernel in phi.kernels("sca*", backend="acme")] == [
        "scale (acme, any, float32)",
        "scale (acme, any, float64)",
        "scale (acme, ragged, float32)",
    ]
    assert [kernel.function for kernel in phi.kernels("scale", layout=phi.Layout.RAGGED)] == [zeros_kernel]
    assert [kernel.function for kernel in phi.kernels("scale", layout="nchw", dtype=np.float32)] == [scale_kernel]
    assert phi.kernels("scale", backend="reference") == []


def test_a_second_function_on_a_key_is_an_error_that_names_both_and_changes_nothing():
    register(scale_kernel)
    with pytest.raises(phi.DuplicateKernelError, match=r"scale_kernel.*zeros_kernel with override=True"):
        register(zeros_kernel, dtypes=["float64", "float32"])
    assert [kernel.function for kernel in phi.kernels("scale")] == [scale_kernel]


def test_an_override_takes_effect_at_once_and_can_be_undone():
    register(scale_kernel)
    assert result() == [2, 4]
    register(zeros_kernel, override=True)
    assert result() == [0, 0]
    phi.unregister_kernel(zeros_kernel)
    assert result() == [2, 4]
    with pytest.raises(phi.InvalidArgumentError, match="zeros_kernel is not a registered kernel"):
        phi.unregister_kernel(zeros_kernel)


def test_a_kernel_beneath_an_override_can_be_renewed_or_removed():
    register(scale_kernel)
    register(zeros_kernel, override=True)
    register(scale_kernel)
    assert result() == [0, 0]
    phi.unregister_kernel(scale_kernel)
    phi.unregister_kernel(zeros_kernel)
    assert phi.kernels("scale") == []


def test_a_wrapper_that_borrows_a_kernels_name_does_not_replace_it():
    @functools.wraps(register(scale_kernel))
    def negated(*arguments, **attrs):
        return -scale_kernel(*arguments, **attrs)

    register(negated, override=True)
    assert result() == [-2, -4]
    phi.unregister_kernel(negated)
    assert result() == [2, 4]


def test_a_notebook_cell_can_be_edited_and_run_again():
    cell = """
phi.register_backend(phi.Backend("notebook", place="cpu"))
@phi.define_op("shift")
def shift(x): return x
@phi.register_kernel("shift", backend="notebook", dtypes=["float32"])
def shift_kernel(ctx, x): return x.data + {}
"""
    for amount in (1, 10):
        exec(cell.format(amount), {"phi": phi, "__name__": "__main__"})
        assert phi.ops.shift(X).numpy().tolist() == [1 + amount, 2 + amount]


def test_lambdas_are_the_same_only_if_their_code_is():
    for _ in range(2):
        register(lambda ctx, x, *, factor: x.data * factor)
    with pytest.raises(phi.DuplicateKernelError):
        register(lambda ctx, x, *, factor: x.data + factor)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x, *, factor: None, "too many positional"),
        (lambda ctx, y, *, factor: None, "y should be x"),
        (lambda ctx, x, y, *, factor: None, "missing a required argument: 'y'"),
        (lambda ctx, x, *, facter=1: None, "the op has no attribute facter"),
    ],
)
def test_a_kernels_signature_is_checked_against_its_ops(function, problem):
    with pytest.raises(phi.InvalidArgumentError, match=rf"must be \(ctx, x, \*, factor\), but {problem}"):
        register(function)


def test_a_kernel_cannot_leave_out_an_attribute_that_has_no_default():
    with pytest.raises(phi.InvalidArgumentError, match="kernel_sizes is missing"):
        register(lambda ctx, x: None, op="sparse_maxpool")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"op": "scael"}, "did you mean scale"),
        ({"backend": "acne"}, "did you mean acme"),
        ({"dtypes": []}, "at least one dtype"),
        ({"dtypes": None}, "dtypes must be a numeric dtype"),
        ({"layout": "csr"}, "unknown layout"),
        ({"inputs": {"y": phi.Arg()}}, "inputs must map some of x"),
        ({"supports": "yes"}, "supports must be a function"),
        ({"function": 3}, "a kernel must be a function"),
    ],
)
def test_a_bad_registration_is_refused(keywords, message):
    with pytest.raises(phi.PhiError, match=message):
        register(**{"function": scale_kernel} | keywords)
    assert phi.kernels("scale") == []


@pytest.mark.parametrize(
    ("name", "body", "keywords", "message"),
    [
        ("mode", lambda x: x, {}, "already defined by phikernels.opdefs.mode.mode"),
        ("my op", lambda x: x, {}, "must be an identifier"),
        ("new", lambda *x: x, {}, "cannot take"),
        ("a.b.c", lambda x: x, {}, "must be an identifier"),
        ("phi.new", lambda x: x, {}, "a namespace other than phi"),
        ("new", lambda x: x, {"outputs": ()}, "at least one output"),
        ("new", lambda x: x, {"mutates": "y"}, "each of mutates must be one of x"),
        ("new", lambda x: x, {"shape_only": ["y"]}, "each of shape_only must be one of x"),
        ("new", lambda x: x, {"views": {"out": "y"}}, "must be one of x, got 'y'"),
        ("new", lambda x: x, {"autocast": "half"}, "autocast must be one of lower, promote, float32"),
        ("new", lambda x: x, {"tolerance": {"float32": -1}}, "tolerance must be finite and not negative"),
        ("new", lambda x, factor=1.0: x, {}, r"put attributes after a \*"),
        ("new", lambda x: x, {"key": "y"}, "key must be one of x"),
    ],
)
def test_a_bad_definition_is_refused(name, body, keywords, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        phi.define_op(name, **keywords)(body)


@pytest.mark.parametrize(
    ("body", "rules", "message"),
    [
        (lambda x: x.shape, {}, "definition must return a Meta"),
        (lambda x: x, {"normalize": lambda x: None}, "normalize must return a dict"),
        (lambda x: x, {"normalize": lambda x: {"axis": 0}}, "normalize must return a dict"),
        (lambda x: x, {"bounds": lambda x: {"x": (0, 3)}}, "bounds must map"),
        (lambda x: x, {"bounds": lambda x: {"y": range(3)}}, "bounds must map"),
    ],
)
def test_a_rule_that_returns_the_wrong_thing_is_named(body, rules, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"new: its {message}"):
        phi.define_op("new", **rules)(body)(X)


def test_a_backend_must_be_sound_and_new():
    with pytest.raises(phi.InvalidArgumentError, match="priority must be"):
        phi.Backend("new", place="cpu", priority="high")
    with pytest.raises(phi.InvalidArgumentError, match="needs plugin API version 2"):
        phi.register_backend(phi.Backend("new", place="cpu", api_version=2))
    with pytest.raises(phi.InvalidArgumentError, match="taken by the plugin reference"):
        phi.register_backend(phi.Backend("reference", place="cpu"))


def test_a_script_can_put_its_own_kernel_before_a_built_in_one():
    register(lambda ctx, x: x.data.copy(), op="relu")
    assert server("relu") == "acme"
