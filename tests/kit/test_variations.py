"""Faults that no sample shows are found by its variations, shrunk and explained. Correct kernels still pass."""

import inspect
import re

import numpy as np
import pytest
from kit import model_ops
from kit.model_ops import added_rows, in_precision, rms_of, softmax_of

import phikernels as phi
from phikernels import testing

pytestmark = pytest.mark.usefixtures("full_effort")


def vector_path_is_empty(x):
    return x.sum(-1) * (x.shape[-1] % 32 != 0)


def tail_is_dropped(x):
    width = x.shape[-1]
    return x[..., : width - width % 16 if width > 16 else width].sum(-1)


def row_must_fit_one_block(x):
    return x[..., :4096].sum(-1)


def grid_is_16_bits(x):
    return x.sum(-1) * (np.arange(len(x)) < 65535)


def carry_is_lost_between_blocks(x):
    return np.concatenate([part.cumsum(-1) for part in np.split(x, range(1024, x.shape[-1], 1024), -1)], -1)


def fast_path_transposes(a, b):
    is_tiled = all(extent % 16 == 0 for extent in (*a.shape, *b.shape))
    return (a @ b).T.reshape(len(a), -1) if is_tiled else a @ b


def corner_tile_is_skipped(a, b):
    out = a @ b
    out[len(a) // 64 * 64 or len(a) :, b.shape[1] // 64 * 64 or b.shape[1] :] = 0
    return out


def pairs_are_split_across_tiles(x):
    return model_ops.rotated(x) * (x.shape[-1] <= 128)


def total_in_half(x):
    return x.cumsum(-1, dtype=np.float16)[..., -1] if x.shape[-1] > 10 else x.sum(-1, dtype=np.float32)


def squares_in_half(x, weight):
    return x / np.sqrt((x * x).astype(np.float32).mean(-1, keepdims=True) + 1e-5) * weight


def no_maximum(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def masks_with_a_billion(x):
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-1e9))
    return weights / weights.sum(-1, keepdims=True)


def variance_in_one_pass(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)


def last_tie_wins(x):
    return x.shape[-1] - 1 - x[..., ::-1].argmax(-1)


def assumes_sorted(x, ids, *, count):
    out, starts = np.zeros((count, x.shape[1]), x.dtype), np.flatnonzero(np.diff(ids, prepend=-1))
    out[ids[starts]] = np.add.reduceat(x, starts)
    return out


def counts_in_16_bits(x, ids, *, count):
    return added_rows(x, ids, count=count) * (np.bincount(ids, minlength=count) < 2**16)[:, None]


def needs_16_bytes(x):
    return x.sum(-1) + (x.shape[-1] % 4 == 0 and x.ctypes.data % 16 != 0)


def cached_by(key, checked=lambda array: None):
    """Make arithmetic that keeps a copy of its last argument, as a kernel does that packs its weights."""
    kept = {}

    def packed(x, weight):
        name = key(weight), weight.shape, checked(weight)
        return rms_of(x, kept.setdefault(name, (weight, weight.copy()))[1] if len(weight) >= 8 else weight)

    return packed


def scratch_is_cleared_once():
    scratch = {}

    def sums(x):
        if x.size < 2**15:
            return x.sum(-1)
        scratch[x.shape] = scratch.get(x.shape, 0) + x.sum(-1)
        return scratch[x.shape]

    return sums


def loses_an_update_now_and_then():
    calls = {}

    def sums(x):
        calls[x.shape] = calls.get(x.shape, 0) + 1
        return x.sum(-1) + (x.size > 2**17 and calls[x.shape] % 5 == 0)

    return sums


FAULTS = [
    ("sums", "float32", vector_path_is_empty, r"\[1, 32\]\).*with 32 columns of x, but not with one more or one less"),
    ("sums", "float32", tail_is_dropped, r"float32\[1, 17\]\).*it fails from 17 columns of x"),
    ("sums", "float32", row_must_fit_one_block, "from 4,097 columns"),
    ("sums", "float32", grid_is_16_bits, r"\[65536, 1\]\).*from 65,536 rows"),
    ("cumsum", "float32", carry_is_lost_between_blocks, "from 1,025 columns"),
    ("matmul", "float32", fast_path_transposes, r"a: float32\[16, 16\], b: float32\[16, 16\]"),
    ("matmul", "float32", corner_tile_is_skipped, "from 65 rows of a.*from 65 columns of b"),
    ("rotate", "float32", pairs_are_split_across_tiles, r"float32\[1, 130\]"),
    ("lookup", "float32", lambda table, ids: table[ids.astype(np.int16)], "from 32,769 rows of table"),
    ("scatter", "float32", counts_in_16_bits, "from 65,536 rows"),
    ("sorted", "float32", lambda x, ids, *, count: added_rows(x[:256], ids[:256], count=count), "from 257 rows"),
    ("distinct", "float32", lambda x, ids, *, count: added_rows(x, ids % 256, count=count), "from 257 as count"),
    ("spmv", "float32", lambda *parts: model_ops.product(*parts) * (len(parts[1]) < 99), "from 99 elements of poin"),
    ("sums", "float16", total_in_half, "expected"),
    ("rms", "float16", squares_in_half, r"x: float16\[1, 1\].*only with large values \(up to \S+\) in x"),
    ("softmax", "float32", no_maximum, r"\[1, 1\].*only with large values"),
    ("softmax", "float32", masks_with_a_billion, "only with large values"),
    ("peaks", "float32", lambda x: x.max(-1, initial=-1e30), "only with large values"),
    ("peaks", "float64", lambda x: x.max(-1) * (abs(x.max(-1)) > 1e-30), "only with small values"),
    ("norm", "float32", variance_in_one_pass, r"float32\[1, 2\]"),
    ("argmax", "float32", last_tie_wins, r"\[1, 2\].*only with ties in x"),
    ("scatter", "float32", assumes_sorted, r"x: float32\[\d, 1\].*only while ids is not sorted"),
    ("sums", "float32", needs_16_bytes, r"\[1, 4\].*only with inputs that are aligned only to their elements"),
    ("rms", "float32", lambda: cached_by(id), r"\[1, 8\].*only after an update in place"),
    ("rms", "float32", lambda: cached_by(lambda w: w.ctypes.data), "only after an update in place"),
    ("rms", "float32", lambda: cached_by(id, lambda w: (w[0], w[-1])), "only after an update in place"),
    ("rms", "float32", lambda: cached_by(len), "only after a call with other values of the same shape"),
    ("sums", "float32", scratch_is_cleared_once, r"\[(16384, 2|32768, 1)\]"),
    ("sums", "float32", loses_an_update_now_and_then, "other bits the next time"),
]


def is_factory(arithmetic):
    return not inspect.signature(arithmetic).parameters


@pytest.mark.parametrize(("op", "dtype", "arithmetic", "message"), FAULTS)
def test_a_fault_that_the_sample_misses_is_found_and_repeats(op, dtype, arithmetic, message, acme, tmp_path):
    def register(arithmetic):
        arithmetic = arithmetic() if is_factory(arithmetic) else arithmetic
        acme(f"m.{op}", [dtype], override=True)(np.errstate(all="ignore")(in_precision(None, arithmetic)))
        return testing.checks("acme")[0]

    model_ops.define(op, dtype)
    assert register(arithmetic).run(effort=0).status == "passed"
    result = register(arithmetic).run(tmp_path)
    assert re.search(message, result.reason.partition("it was shrunk from")[0], re.DOTALL), result

    # A new kernel has no state, like one in a new process.
    register(arithmetic)
    (replay,) = testing.checks("acme", cases=tmp_path)
    assert replay.run().status == "failed"
    acme(f"m.{op}", [dtype], override=True)(
        in_precision(np.float32 if dtype == "float16" else None, model_ops.OPS[op][3])
    )
    assert replay.run().status == "passed"


def test_a_kernel_for_round_widths_gets_long_inputs_of_such_a_width(acme):
    model_ops.define("sums", "float32")
    acme("m.sums", supports=lambda x: "too narrow" * (x.shape[-1] % 8 > 0) or None)(in_precision(None, grid_is_16_bits))
    assert "m.sums(x: float32[65536, 8])" in testing.checks("acme")[0].run().reason


def test_a_kernel_whose_work_is_quadratic_is_spared_long_inputs(acme):
    def by_pairs(x):
        assert x.shape[-1] < 5000
        return np.stack([np.where(np.tri(len(row), dtype=bool), row, -np.inf).max() for row in x])

    model_ops.define("peaks", "float32")
    acme("m.peaks", supports=lambda x: "too many" * (x.shape[0] > 8) or None)(in_precision(None, by_pairs))
    result = testing.checks("acme")[0].run()
    assert (result.status, "more than 1,025 columns of x" in "".join(result.uncovered)) == ("passed", True), result


def in_order(x):
    return x.cumsum(-1)[..., -1]


def by_powers_of_two(x):
    weights = np.exp2((x - x.max(-1, keepdims=True)) * x.dtype.type(np.log2(np.e)))
    return weights * (1 / weights.cumsum(-1)[..., -1:])


def in_any_order(x, ids, *, count):
    order = np.random.default_rng().permutation(len(ids))
    return added_rows(x[order], ids[order], count=count)


@pytest.mark.parametrize(
    ("op", "dtype", "arithmetic"),
    [
        ("sums", "float32", in_order),
        ("cumsum", "float32", None),
        ("softmax", "float32", by_powers_of_two),
        ("norm", "float32", None),
        ("rms", "float16", None),
        ("matmul", "bfloat16", None),
        ("sorted", "float32", assumes_sorted),
        ("unbounded", "float32", assumes_sorted),
        ("spmv", "float32", None),
    ],
)
def test_a_correct_kernel_that_rounds_otherwise_passes(op, dtype, arithmetic, acme):
    model_ops.define(op, dtype)
    acme(f"m.{op}", [dtype])(in_precision(np.float32, arithmetic or model_ops.OPS[op][3]))
    result = testing.checks("acme")[0].run()
    assert (result.status, result.passed > 100) == ("passed", True), result.reason


def test_a_kernel_is_not_blamed_for_the_rounding_or_overflow_of_its_reference(acme):
    def in_order_as_given(x):
        return in_order(x) if x.shape[-1] > 10 else x.sum(-1)

    model_ops.define("sums", "float16")
    on_reference = phi.register_kernel("m.sums", backend="reference", dtypes=["float16", "float64"], override=True)
    on_reference(in_precision(None, in_order_as_given))
    acme("m.sums", ["float16"])(in_precision(np.float32, lambda x: x.sum(-1)))
    result = testing.checks("acme")[0].run()
    assert result.status == "passed", result.reason


@pytest.mark.parametrize(
    ("deterministic", "factor", "message"), [(False, 1, "^$"), (True, 1, "other bits"), (False, 1.01, "expected")]
)
def test_the_last_bits_may_vary_only_where_that_is_declared(deterministic, factor, message, acme):
    model_ops.define("scatter", "float32")

    @acme("m.scatter", deterministic=deterministic)
    def with_atomics(ctx, x, ids, *, count):
        return in_any_order(x.data, ids.data, count=count) * np.float32(factor if ctx.threads == 3 else 1)

    result = testing.checks("acme")[0].run()
    assert re.search(message, result.reason), result


def test_a_verdict_and_its_report_are_the_same_on_every_run(acme):
    model_ops.define("softmax", "float32")
    acme("m.softmax")(in_precision(None, lambda x: softmax_of(x) * (x.shape[-1] != 48)))
    first, second = (testing.checks("acme")[0].run() for _ in range(2))
    assert (first, first.status) == (second, "failed")
