"""The samples expose the mistakes that are usually made in these ops. Each kernel here is right but for one of them."""

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing


def maximum_starts_from_zero(right, x, src, dst, **attrs):
    out, counts = right(x, src, dst, **attrs)
    return np.maximum(out.data, 0) if attrs["pool_type"] == "MAX" else out, counts


def integer_mean_goes_through_floats(right, x, src, dst, **attrs):
    out, counts = right(x.astype("float64") if attrs["pool_type"] == "MEAN" else x, src, dst, **attrs)
    return out.astype(x.dtype), counts


def total_is_kept_in_half_precision(right, x, src, dst, **attrs):
    out, counts = right(x, src, dst, **attrs)
    if attrs["pool_type"] == "SUM" and len(src.data) > 1024:
        out.data[...] = 0
        np.add.at(out.data, dst.data, x.data[src.data])
    return out, counts


def indices_are_read_as_int32(right, x, src, dst, **attrs):
    return right(x, src.data.view(np.int32)[: len(src.data)], dst, **attrs)


def mode_gives_the_first_occurrence(right, x, *, axis, keepdim):
    values, indices = right(np.flip(x.data, axis if x.ndim else None), axis=axis, keepdim=keepdim)
    return values, (x.shape[axis] - 1 if x.ndim else 0) - indices.data


def mode_sees_1024_elements(right, x, *, axis, keepdim):
    return right(x.data[(slice(None),) * axis + (slice(1024),)] if x.ndim else x, axis=axis, keepdim=keepdim)


def pad_value_is_rounded_to_float32(right, x, *, pad_value, **attrs):
    return right(x, pad_value=np.float32(pad_value), **attrs)


def submanifold_sorts_its_sites(right, x, kernel, **attrs):
    order = np.lexsort(x.indices.data[::-1]) if attrs["subm"] else slice(None)
    return right(phi.sparse_coo(x.indices.data[:, order], x.data[order], x.shape), kernel, **attrs)


def submanifold_ignores_dilation(right, x, kernel, **attrs):
    return right(x, kernel, **attrs | ({"dilations": 1} if attrs["subm"] else {}))


def flat_coordinates_wrap_at_32_bits(right, x, kernel, **attrs):
    out, rulebook = right(x, kernel, **attrs)
    cells = np.ravel_multi_index(tuple(x.indices.data), x.shape[:4])
    return out.with_values(out.data + (len(np.unique(cells % 2**32)) < len(cells))), rulebook


def softmax_keeps_the_maximum_in(right, x, segment_ids, *, num_segments):
    totals = np.zeros((num_segments, *x.shape[1:]))
    with np.errstate(all="ignore"):
        np.add.at(totals, segment_ids.data, np.exp(x.data))
        naive = np.exp(x.data) / totals[segment_ids.data]
    return naive if np.isfinite(x.data).all() else right(x, segment_ids, num_segments=num_segments)


def cells_are_found_in_float32(right, points, *, voxel_size, **attrs):
    return right(points, voxel_size=np.float32(voxel_size), **attrs)


@pytest.mark.parametrize(
    ("op", "layout", "dtype", "mistake"),
    [
        ("graph_send_recv", "any", "float32", maximum_starts_from_zero),
        ("graph_send_recv", "any", "int64", integer_mean_goes_through_floats),
        ("graph_send_recv", "any", "float16", total_is_kept_in_half_precision),
        ("graph_send_recv", "any", "float32", indices_are_read_as_int32),
        ("mode", "any", "int32", mode_gives_the_first_occurrence),
        ("mode", "any", "float32", mode_sees_1024_elements),
        ("sequence_pool", "ragged", "float64", pad_value_is_rounded_to_float32),
        ("sparse_conv3d", "sparse_coo", "float32", submanifold_sorts_its_sites),
        ("sparse_conv3d", "sparse_coo", "float32", submanifold_ignores_dilation),
        ("sparse_conv3d", "sparse_coo", "float32", flat_coordinates_wrap_at_32_bits),
        ("segment_softmax", "any", "float64", softmax_keeps_the_maximum_in),
        ("voxelize", "any", "float32", cells_are_found_in_float32),
    ],
)
def test_the_samples_expose(op, layout, dtype, mistake, acme, on_reference):
    def right(*tensors, **attrs):
        return on_reference(op, *tensors, **attrs)

    acme(op, [dtype], layout=layout)(lambda ctx, *tensors, **attrs: mistake(right, *tensors, **attrs))
    result = testing.checks("acme")[0].run()
    assert (result.status, ", expected " in result.reason) == ("failed", True), result.reason
