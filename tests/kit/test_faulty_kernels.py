"""Each kernel here has one fault, which the kit must find, name, and save as a case that fails again."""

import itertools
import re
import unittest

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing
from phikernels.tensors.rulebooks import Rulebook


def past_the_end(array, elements=1):
    """The element that lies `elements` after the last, or with a negative count before the first."""
    flat = array.reshape(-1)
    start, step = (flat[-1:], flat.itemsize) if elements > 0 else (flat[:1], -flat.itemsize)
    return np.lib.stride_tricks.as_strided(start, (abs(elements) + 1,), (step,))[-1:]


def rectified(ctx, x):
    return np.maximum(x.data, 0, out=ctx.empty(x.shape, x.dtype))


def wrong_value(ctx, x):
    out = rectified(ctx, x)
    out.reshape(-1)[20:21] += 1
    return out


def wrong_dtype(ctx, x):
    return rectified(ctx, x).astype(np.float64)


def loses_nan(ctx, x):
    return np.fmax(x.data, 0)


def works_in_place(ctx, x):
    return np.maximum(x.data, 0, out=x.data).copy()


def returns_input_if_positive(ctx, x):
    return x.data[...] if (x.data > 0).all() else rectified(ctx, x)


def stops_after_1024(ctx, x):
    out = ctx.empty(x.shape, x.dtype)
    out.reshape(-1)[:1024] = np.maximum(x.data, 0).reshape(-1)[:1024]
    return out


def trusts_numpy_for_zeros(ctx, x):
    out = np.empty(x.shape, x.dtype)
    np.copyto(out, x.data, where=~(x.data <= 0) if x.shape == (3, 17) else True)
    return out if x.shape == (3, 17) else np.maximum(out, 0)


def writes_past_the_end(ctx, x):
    out = rectified(ctx, x)
    past_the_end(out)[:] = 0
    return out


def writes_before_the_start(ctx, x):
    out = rectified(ctx, x)
    past_the_end(out, -2)[:] = 0
    return out


def reads_past_the_end(ctx, x):
    return rectified(ctx, x) + 0 * past_the_end(x.data)[0]


def depends_on_threads(ctx, x):
    out = rectified(ctx, x)
    return np.nextafter(out, np.float32(9)) if ctx.threads > 1 else out


def raises(ctx, x):
    raise ZeroDivisionError("no luck")


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (wrong_value, r"relu\(x: float32\[2500\]\)\nout\[20\] is \S+, expected \S+ \(1 of 2500"),
        (wrong_dtype, "returned float64.* but the op infers float32"),
        (loses_nan, "is 0.0, expected nan"),
        (works_in_place, "changed its input|aliases"),
        (returns_input_if_positive, "out aliases the input x"),
        (stops_after_1024, r"out\[1024\] was left unwritten"),
        (trusts_numpy_for_zeros, "was left unwritten"),
        (writes_past_the_end, "wrote outside the float32.* from ctx.empty, at element 1 of 1"),
        (writes_before_the_start, "wrote outside .* at element -2"),
        (reads_past_the_end, "unwritten memory|is nan"),
        (depends_on_threads, "other bits the next time"),
        (raises, r"ZeroDivisionError: no luck\n.*\(acme, any, float32\)\nat .*test_faulty_kernels.py:\d+, in raises"),
    ],
)
def test_a_faulty_relu_is_caught(kernel, message, acme, fault_of):
    acme("relu")(kernel)
    assert re.search(message, fault_of())


def test_a_sound_kernel_passes(acme):
    acme("relu")(rectified)
    (check,) = testing.checks("acme")
    check()
    assert check.run().passed > 10


def test_calling_a_check_raises_its_failure(acme, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    acme("relu")(loses_nan)
    with pytest.raises(AssertionError, match="expected nan"):
        testing.checks("acme")[0]()


def test_an_output_buffer_that_is_reused_is_caught(acme, fault_of):
    buffers = {}
    acme("relu")(lambda ctx, x: np.maximum(x.data, 0, out=buffers.setdefault(x.shape, np.empty(x.shape, x.dtype))))
    assert "out aliases out of an earlier call" in fault_of()


def test_two_outputs_in_one_array_are_caught(acme, fault_of):
    acme("add_grad")(lambda ctx, x, out_grad: (out_grad.data.copy(),) * 2)
    assert "x_grad aliases the output y_grad" in fault_of()


def test_unwritten_elements_are_caught_where_the_first_poison_is_the_answer(acme, fault_of, on_reference):
    @acme("sequence_pool", layout=phi.Layout.RAGGED, supports=lambda x, pooltype: None if pooltype == "MAX" else "no")
    def skips_empty_sequences(ctx, x, **attrs):
        out, right = on_reference("sequence_pool", x, **attrs)
        max_index = ctx.empty(right.shape, np.int32)
        np.copyto(max_index, right.data, where=right.data >= 0)
        return out, max_index

    assert "max_index[0] was left unwritten" in fault_of()


def test_a_sorted_index_that_goes_wrong_once_it_is_cached_is_caught(acme, fault_of, on_reference):
    @acme("graph_send_recv")
    def drifts(ctx, x, src_index, dst_index, **attrs):
        out, counts = on_reference("graph_send_recv", x, src_index, dst_index, **attrs)
        return out, counts.data + next(dst_index.cached("uses", itertools.count))

    assert "other bits the next time: dst_count" in fault_of()


@pytest.mark.parametrize(
    ("mishandles", "note"),
    [
        (lambda rulebook: rulebook is None, "without the forward's optional outputs"),
        (lambda rulebook: type(rulebook) is phi.Tensor, "as a plain table"),
        (lambda rulebook: type(rulebook) is Rulebook, "rulebook: int32[3, ?]"),
    ],
)
def test_a_lone_gradient_kernel_must_take_every_form_of_rulebook(mishandles, note, acme, fault_of, on_reference):
    @acme("sparse_maxpool_grad", layout=phi.Layout.SPARSE_COO)
    def gradient(ctx, x, rulebook, out, out_grad, *, ties, **attrs):
        return on_reference("sparse_maxpool_grad", x, rulebook, out, out_grad, ties=ties, **attrs).data + mishandles(
            rulebook
        )

    assert note in fault_of()


def test_a_gradient_must_take_its_own_backends_rulebook(acme, on_reference):
    class Own(Rulebook):
        pass

    @acme("sparse_maxpool", layout=phi.Layout.SPARSE_COO)
    def forward(ctx, x, **attrs):
        out, book = on_reference("sparse_maxpool", x, **attrs)
        return out, Own(book.sites, book.geometry, book.out_sites, book.numpy)

    @acme("sparse_maxpool_grad", layout=phi.Layout.SPARSE_COO)
    def gradient(ctx, x, rulebook, out, out_grad, *, ties, **attrs):
        return on_reference("sparse_maxpool_grad", x, rulebook, out, out_grad, ties=ties, **attrs).data + isinstance(
            rulebook, Own
        )

    of_forward, of_gradient = (check.run() for check in testing.checks("acme"))
    assert (of_forward.status, of_gradient.status) == ("passed", "failed")
    assert "with the rulebook from acme" in of_gradient.reason


def test_a_gradient_that_multiplies_by_a_mask_is_caught(acme, fault_of):
    acme("relu_grad")(np.errstate(invalid="ignore")(lambda ctx, out, out_grad: out_grad.data * (out.data > 0)))
    assert "expected 0.0" in fault_of()


@pytest.mark.parametrize("layout", ["dense", "nchw", "nhwc", "ncdhw", "ndhwc"])
def test_a_kernel_for_a_labelled_layout_is_really_run(layout, acme, fault_of):
    @acme("segment_softmax" if len(layout) == 4 else "relu", layout=layout)
    def off_by_one(ctx, x, *others, **attrs):
        return x.data + 1

    assert re.search(rf"x: float32\[.*\]{'' if layout == 'dense' else ' ' + layout}.*\nout\[.* expected", fault_of())


def test_a_kernel_for_any_layout_is_reached_behind_a_dense_one(acme):
    acme("relu", layout="dense")(rectified)
    acme("relu", layout="any")(raises)
    assert {str(check.key.layout): check.run().status for check in testing.checks("acme")} == {
        "dense": "passed",
        "any": "failed",
    }


def test_a_declined_call_is_no_pass_though_another_backend_could_serve_it(acme):
    acme("relu", supports=lambda x: "not today")(rectified)
    (check,) = testing.checks("acme")
    assert (check.run().status, check.run().passed) == ("declined", 0)
    with pytest.raises(unittest.SkipTest, match="not today"):
        check()


@pytest.mark.parametrize(
    ("op", "key"), [("mode", {"layout": "ndhwc"}), ("mode", {"layout": "ragged"}), ("relu", {"dtypes": ["int16"]})]
)
def test_a_kernel_that_cannot_be_compared_is_unchecked(op, key, acme):
    acme(op, **key)(lambda ctx, x, **attrs: rectified(ctx, x))
    assert testing.checks("acme")[0].run().status == "unchecked"


def test_an_unavailable_backend_fails(scratch_registry):
    phi.register_backend(phi.Backend("away", place="cpu", probe=lambda: "no licence"))
    phi.register_kernel("relu", backend="away", dtypes=["float32"])(rectified)
    result = testing.checks("away")[0].run()
    assert (result.status, result.reason) == ("failed", "away cannot run here: no licence")


@pytest.mark.parametrize(("backend_name", "message"), [("acme", "nothing to check"), ("acne", "did you mean acme")])
def test_an_empty_list_of_checks_is_an_error(backend_name, message, acme):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        testing.checks(backend_name)


def device_relu(ctx, x):
    out = ctx.empty(x.shape, x.dtype)
    np.maximum(x.data.memory, 0, out=out.memory)
    return out


def device_overrun(ctx, x):
    out = device_relu(ctx, x)
    past_the_end(out.memory)[:] = 0
    return out


def device_skips_zeros(ctx, x):
    out = ctx.empty(x.shape, x.dtype)
    np.copyto(out.memory, x.data.memory, where=~(x.data.memory <= 0))
    return out


def device_view_of_input(ctx, x):
    return x.data.reshape(x.shape) if (x.data.memory > 0).all() else device_relu(ctx, x)


def device_scribbles(ctx, x):
    out = device_relu(ctx, x)
    x.data.memory[...] = 0
    return out


@pytest.mark.parametrize("sliceable", [True, False])
def test_a_sound_device_kernel_passes(sliceable, toy):
    toy(sliceable)(device_relu)
    assert testing.checks("toy")[0].run().status == "passed"


@pytest.mark.parametrize(
    ("kernel", "sliceable", "message"),
    [
        (device_overrun, True, "wrote outside"),
        (device_view_of_input, True, "aliases the input x"),
        (device_skips_zeros, False, "left unwritten"),
        (device_scribbles, False, "changed its input"),
    ],
)
def test_a_faulty_device_kernel_is_caught(kernel, sliceable, message, toy, fault_of):
    toy(sliceable)(kernel)
    assert message in fault_of("toy")


@pytest.mark.parametrize(("sliceable", "omitted"), [(True, []), (False, ["guard bytes", "outputs that are views"])])
def test_the_checks_that_a_device_rules_out_are_named(sliceable, omitted, toy, cli):
    toy(sliceable)(device_relu)
    result = testing.checks("toy")[0].run()
    assert [text[: len(start)] for start, text in zip(omitted, result.omitted, strict=True)] == omitted
    assert ("NOT RUN relu\n  guard bytes" in cli("check", "--backend", "toy").output) != sliceable


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (2, "failed")])
def test_a_gradient_kernel_is_checked_when_some_gradients_are_not_needed(factor, status, acme):
    @acme("add_grad")
    def gradient(ctx, x, out_grad):
        if ctx.needs("x_grad"):
            return out_grad.data.copy(), out_grad.data.copy() if ctx.needs("y_grad") else None
        return None, np.asarray(out_grad.data * np.float32(factor))

    result = testing.checks("acme")[0].run()
    assert (result.status, "no gradient is needed but that of y" in result.reason) == (status, factor == 2)
