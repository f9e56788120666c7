"""Sizes on either side of the kernels' own tiles, and inputs that take their rarer paths."""

import numpy as np
import pytest
from cuda_shim import fake_cupy
from cuda_shim.support import assert_matches_reference, normal, scene, small_integers, with_gradients
from ops.support import FLOATS, bits, flat, line

import phikernels as phi
from phikernels import ops
from phikernels_cuda.runtime import programs

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("depth", "width", "groups"), [(3, 5, 1), (32, 32, 1), (40, 70, 1), (9, 17, 3), (8, 8, 2), (1, 1, 12), (2, 3, 4)]
)
def test_convolution_of_any_channel_counts(depth, width, groups, dtype):
    kernel = (normal((1, 3, 1, depth, width * groups), "float64") / depth**0.5).astype(dtype)
    assert_matches_reference("sparse_conv3d", scene(70, depth * groups, dtype), kernel, groups=groups, paddings=1)


@pytest.mark.parametrize(("depth", "groups"), [(5, 1), (9, 2), (1, 4)])
@pytest.mark.parametrize("axes", [(4, 0, 1, 2, 3), (4, 3, 0, 1, 2), (2, 1, 0, 4, 3)], ids=["spconv", "torch", "taps"])
def test_convolution_reads_a_kernel_whose_axes_are_stored_in_another_order(axes, depth, groups):
    x, kernel = scene(40, depth * groups, "float16").to("gpu"), small_integers((2, 1, 3, depth, 16), "float16")
    stored = phi.tensor(kernel.transpose(axes), place="gpu").data
    views = phi.tensor(stored.transpose(tuple(np.argsort(axes)))), kernel
    strided, packed = (bits(with_gradients("sparse_conv3d", (x, each), {"groups": groups})) for each in views)
    assert strided == packed


def test_a_kernel_that_is_not_frozen_is_read_anew_by_each_call():
    x, kernel = line(3, {1: 2}).to("gpu"), phi.tensor(np.ones((1, 1, 1, 1, 1), np.float32), place="gpu")
    assert flat(ops.sparse_conv3d(x, kernel)[0]) == [2]
    ops.add_(kernel, kernel)
    assert flat(ops.sparse_conv3d(x, kernel)[0]) == [4]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("window", [{"subm": True}, {"strides": 2, "paddings": 2}], ids=["subm", "strided"])
def test_convolution_with_more_taps_than_a_mask_has_bits_and_more_rows_than_a_strip(window, dtype):
    kernel = (normal((3, 3, 5, 2, 3), "float64") / 8).astype(dtype)
    assert_matches_reference("sparse_conv3d", scene(300, 2, dtype), kernel, **window)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_reaches_only_the_rows_that_use_its_tap(bad, dtype):
    x, kernel = line(9, {0: 1, 1: 2, 5: 3}, dtype), np.array([bad, 10, 100], dtype).reshape(1, 1, 3, 1, 1)
    out, _ = ops.sparse_conv3d(x.to("gpu"), kernel, subm=True)
    np.testing.assert_array_equal(out.values.numpy().astype(float).ravel(), [210, bad, 30])


# Segments that start and end on, and next to, the edges of tiles of 64 and of 4,096 rows.
LENGTHS = [0, 1, 63, 64, 0, 129, 3839, 8192, 1, 4095, 200, 4200, 0]


@pytest.mark.parametrize("width", [1, 8])
@pytest.mark.parametrize("pooltype", ["SUM", "MAX"])
def test_long_sequences_are_reduced_through_tiles(pooltype, width):
    x = phi.ragged(small_integers((sum(LENGTHS), width), "float32", top=500), lengths=LENGTHS)
    assert_matches_reference("sequence_pool", x, pooltype=pooltype)


@pytest.mark.parametrize("pool_type", ["MEAN", "MIN"])
def test_nodes_with_many_edges_are_reduced_through_tiles(pool_type):
    rng, ends = np.random.default_rng(0), np.repeat(np.arange(len(LENGTHS)), LENGTHS)
    x, weight = small_integers((len(LENGTHS), 2, 2), "float64"), small_integers((len(ends), 2), "float64", top=50)
    assert_matches_reference("graph_send_ue_recv", x, weight, *rng.permuted([ends, ends], axis=1), pool_type=pool_type)


def test_softmax_over_long_segments():
    ids = np.random.default_rng(0).permutation(np.repeat(np.arange(len(LENGTHS)), LENGTHS))
    x, runs = 30 * normal((len(ids), 2), "float64"), []
    for fake_cupy.machine.backwards in (True, False):
        # One score takes nearly all of a segment, so the gradient's terms cancel. `verify` allows for their rounding.
        with phi.options(backends=["cuda"], verify=True):
            runs.append(bits(with_gradients("segment_softmax", (x, ids), {"num_segments": len(LENGTHS)})))
    assert runs[0] == runs[1]


def test_a_long_segment_does_not_fall_to_one_thread(machine):
    ops.sequence_pool(phi.ragged(np.ones(64 * 64 * 3, np.float32), lengths=[64 * 64 * 3]).to("gpu"), pooltype="SUM")
    assert [entry[1] for entry in machine.log if entry[0] == "launch"] == ["pool_sum"] * 3


@pytest.mark.parametrize("head_width", [1, 3, 8, 33, 260])
def test_the_weight_gradient_sums_heads_of_any_width(head_width):
    x, weight = normal((3, 2, head_width), "float32"), normal((5, 2), "float32")
    assert_matches_reference("graph_send_ue_recv", x, weight, [0, 1, 2, 2, 0], [1, 1, 0, 2, 2])


def test_voxelize_passes_over_many_outside_points_before_a_crowded_voxel():
    points = np.repeat([[-1.0, 0, 0], [0.5, 0.5, 0.5], [1.5, 0.25, 0.5]], [300, 9000, 5], axis=0)
    out, point_rows = ops.voxelize(phi.tensor(points, place="gpu"), voxel_size=1, grid=2)
    assert out.values.numpy().tolist() == [[0.5, 0.5, 0.5], [1.5, 0.25, 0.5]]
    assert point_rows.numpy().tolist() == [-1] * 300 + [0] * 9000 + [1] * 5


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    "shape", [(300, 1, 1), (5, 8, 7), (40, 9, 1), (3, 257, 2), (2, 2048, 1), (2, 2049, 2), (1, 9000, 1)]
)
def test_mode_of_lanes_in_shared_and_in_global_memory(shape, dtype):
    for top in (2, 10**6):
        assert_matches_reference("mode", small_integers(shape, dtype, top), axis=1)


@pytest.mark.parametrize("length", [5, 3000])
def test_mode_leaves_out_nans_and_joins_the_two_zeros(length):
    x = np.full((2, length), np.nan, np.float32)
    x[1, :5] = [-1, 0.0, -0.0, np.nan, 1]
    assert ops.mode(phi.tensor(x, place="gpu"))[1].numpy().tolist() == [0, 2]


def test_subnormal_numbers_are_not_flushed_to_zero():
    tiny = np.array([1e-44, 3e-44], np.float32)
    x = phi.tensor(tiny, place="gpu")
    assert ops.add(x, x).numpy().tolist() == (2 * tiny).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_may_start_at_any_element_of_a_buffer(dtype):
    x, kernel, edges = scene(40, 16, dtype), small_integers((1, 1, 3, 16, 16), dtype), np.arange(40)
    buffer = phi.tensor(np.append(np.zeros(1, dtype), x.data), place="gpu").data
    shifted = x.to("gpu").with_values(buffer[1:].reshape(40, 16))

    def run(x):
        return (
            *with_gradients("sparse_conv3d", (x, kernel), {"subm": True}),
            *with_gradients("graph_send_recv", (x.values, edges, edges // 3), {"pool_type": "MAX"}),
            ops.sequence_pool(phi.ragged(x.values, lengths=[15, 25]))[0],
            ops.relu(x),
        )

    assert bits(run(shifted)) == bits(run(x.to("gpu")))


@pytest.mark.parametrize("subm", [False, True])
@pytest.mark.parametrize(
    ("positions", "message"), [([1, 2**40], "row 1 .* outside"), ([-1, 1], "row 0 .* outside"), ([2, 2], "duplicates")]
)
def test_bad_sites_that_skipped_their_check_are_an_error(positions, message, subm):
    x = phi.sparse_coo([[0, 0]] * 3 + [positions], np.ones((2, 1)), (1, 1, 1, 4, 1), check=False)
    with pytest.raises(phi.InvalidArgumentError, match=message):
        ops.sparse_conv3d(x.to("gpu"), np.ones((1, 1, 3, 1, 1)), subm=subm)


def test_long_sums_in_gradients_keep_their_precision(cupy):
    """Added one after another, this many tenths would be off by more than 1e-4."""
    count, one = 100_000, np.ones((1, 1), np.float32)
    with phi.options(backends=["cuda"]):
        _, pullback = phi.vjp(
            "graph_send_recv", one, np.zeros(count, int), np.arange(count), pool_type="MAX", out_size=count
        )
        np.testing.assert_allclose(pullback(np.full((count, 1), 0.1, np.float32))[0].numpy(), count / 10, rtol=1e-5)
        _, pullback = phi.vjp("graph_send_ue_recv", np.ones((1, 1, 4 * count + 1), np.float32), one, [0], [0])
        np.testing.assert_allclose(
            pullback(np.full((1, 1, 4 * count + 1), 0.1, np.float32))[1].numpy(), 40_000.1, rtol=5e-5
        )


FIRST_SLOTS = """
KERNEL first_slots(const i64* keys, i64 count, i64* slots) {
  slots[thread_number()] = first_slot(keys[thread_number()], 2 * count);
}
"""


def test_evenly_spaced_keys_do_not_crowd_the_hash_tables(monkeypatch):
    """Every table takes its slots from `first_slot`, and is at most half full."""
    common, count = programs._text("runtime/common.cuh"), 4096
    monkeypatch.setattr(programs, "_text", lambda name: common + FIRST_SLOTS)
    launch, steps = programs.Program("slots")(), np.arange(count)
    strides = [*(2**bits for bits in range(52)), 832_040, 2_971_215_073, 2**32 + 1, 2**32 - 1, 1600, 1600**2, -1]
    for keys in [*(steps * stride for stride in strides), steps.astype(float).view(np.int64)]:
        slots = phi.tensor(np.zeros(count, np.int64), place="gpu")
        launch("first_slots", count, phi.tensor(keys, place="gpu").data, count, slots.data)
        # With linear probing, the key of rank r lands at the running maximum of (slot - r), plus r.
        lead = np.sort(slots.numpy()) - steps
        assert (np.maximum.accumulate(lead) - lead).mean() < 1


BOTH_PRODUCTS = """
KERNEL both_products(const int* words, float* out) {
  Fragments in = ((const Fragments*)words)[threadIdx.x];
  float c[4] = {};
  mma(c, in, bfloat16());
  Vec<float, 4> shuffled = bfloat16_product(in);
  for (int i = 0; i < 4; i++) out[threadIdx.x * 4 + i] = c[i], out[128 + threadIdx.x * 4 + i] = shuffled[i];
}
"""


def test_the_bfloat16_product_for_sm_75_equals_the_tensor_cores(monkeypatch):
    tiles = programs._text("primitives/convolution/mma.cuh")
    monkeypatch.setattr(programs, "_text", lambda name: tiles + BOTH_PRODUCTS)
    words = phi.tensor(small_integers((32, 12), "bfloat16").view(np.int32), place="gpu")
    out = phi.tensor(np.zeros((2, 128), np.float32), place="gpu")
    programs.Program("products", block=32)("bfloat16")("both_products", 32, words.data, out.data)
    by_instruction, by_shuffles = out.numpy().tolist()
    assert by_shuffles == by_instruction != [0] * 128
