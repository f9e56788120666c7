import copy
import inspect
import itertools
import threading

import numpy as np
import pytest
import torch
from bridge import acme
from bridge.support import RecordOps, as_torch, deterministic, graph, values_of, voxels, with_gradients
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import phikernels as phi
import phikernels.torch as pt
from phikernels.core import lists
from phikernels.dispatcher.calls import as_tuple
from phikernels.registry.links import link_of
from phikernels.registry.tables import registry

SAMPLED_OPS = sorted(name for name, op in registry.ops.items() if op.samples)


def samples(name, dtype, count):
    """Some of an op's conformance samples, spread over all of them."""
    calls = list(registry.ops[name].sample_calls(phi.Meta((), dtype).dtype))
    return calls[:: max(len(calls) // count, 1)]


def assert_same(found, expected):
    """Sites may differ in their integer type."""
    assert type(found) is type(expected)
    assert_close(values_of(found), values_of(expected), rtol=0, atol=0, equal_nan=True)
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_dtype=False)


def arguments_of(op, tensors, requires_grad):
    """Return a sample's arguments for the op, and the leaves of autograd behind them."""
    tensors = [*tensors, *[None] * (len(op.inputs) - len(tensors))]
    leaves = [
        as_torch(value if name in op.annotations.list_inputs or value is None else phi.tensor(value), requires_grad)
        for name, value in zip(op.inputs, tensors, strict=True)
    ]
    named = zip(op.inputs, leaves, strict=True)
    return [cloned(each) if name in op.mutates else each for name, each in named], leaves


def cloned(value):
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def gradient_in(leaf):
    is_matrix = isinstance(leaf, torch.Tensor) and leaf.is_sparse_csr
    return values_of(leaf.grad) if is_matrix else values_of(leaf).grad


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SAMPLED_OPS)
def test_every_op_gives_the_outputs_and_gradients_of_dispatch(name, dtype, traced):
    op = registry.ops[name]
    # An op that has no kernel for the narrow dtype is tried in a wide one.
    dtype = dtype if phi.kernels(name, dtype=dtype) else "float64"
    for tensors, attrs in samples(name, dtype, 12):
        arguments, leaves = arguments_of(op, tensors, requires_grad=True)
        tensors = copy.deepcopy(tensors) if op.mutates else tensors
        with phi.options(backends=["reference"]), np.errstate(all="ignore"):
            expected, pullback = phi.vjp(name, *tensors, **attrs) if op.grad else (op.function(*tensors, **attrs), None)
            with RecordOps() if traced else torch.enable_grad():
                found = getattr(pt, name)(*arguments, **attrs)
        found = dict(zip(op.outputs, as_tuple(found) if len(op.outputs) > 1 else [found], strict=True))
        for (output, ours), theirs in zip(found.items(), as_tuple(expected), strict=True):
            if output not in op.rulebooks:
                assert_same(ours, as_torch(theirs))
        # With is_test the op does not return what its gradient needs.
        if pullback and not attrs.get("is_test"):
            outputs = [values_of(found[output]) for output in link_of(op).differentiable]
            out_grads = pytree.tree_map(torch.randn_like, outputs)
            with np.errstate(all="ignore"):
                torch.autograd.backward(pytree.tree_leaves(outputs), pytree.tree_leaves(out_grads))
                for leaf, gradient in zip(leaves, pullback(*out_grads), strict=True):
                    assert_same(lists.mapped(gradient_in, leaf), as_torch(gradient))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("name", SAMPLED_OPS)
def test_opcheck_passes(name):
    op = registry.ops[name]
    finite = (
        (arguments, attrs)
        for tensors, attrs in samples(name, "float32", 5)
        for arguments, _ in [arguments_of(op, tensors, requires_grad=op.grad is not None and not op.mutates)]
        if "nan" not in repr(attrs)
        if all(values.isfinite().all() for each in arguments for values in lists.members(values_of(each)))
    )
    for number, (arguments, attrs) in enumerate(itertools.islice(finite, 2)):
        with RecordOps() as recorded:
            getattr(pt, name)(*arguments, **attrs)
        ((overload, args, kwargs),) = recorded.calls
        assert overload.overloadpacket is getattr(torch.ops.phikernels, name)
        args = pytree.tree_map_only(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), args)
        quick = {"test_utils": ("test_schema", "test_faketensor")} if number else {}
        assert set(torch.library.opcheck(overload, args, kwargs, **quick).values()) == {"SUCCESS"}


def test_a_function_has_its_ops_attributes_and_docstring():
    assert list(inspect.signature(pt.mode).parameters) == ["x", "axis", "keepdim"]
    assert pt.mode.__doc__ == phi.ops.mode.__doc__
    assert {"mode", "scatter"} <= set(dir(pt))
    with pytest.raises(AttributeError, match="did you mean graph_send_recv"):
        pt.graph_send_rcv  # noqa: B018


@pytest.fixture
def repeat_rows(scratch_registry):
    """A third party's op, defined long after the bridge was imported. It notes what its kernels see."""
    seen = []

    @phi.define_op("repeat_rows", grad="repeat_rows_grad")
    def forward_op(x, *, times: int = 2, factor: float = 1.0):
        return phi.Meta((x.shape[0] * times, *x.shape[1:]), x.dtype)

    @phi.define_op("repeat_rows_grad", outputs=("x_grad",))
    def gradient_op(x, out_grad, *, times: int = 2, factor: float = 1.0):
        return x

    @phi.register_kernel("repeat_rows", backend="reference", dtypes=["float32"])
    def forward(ctx, x, *, times, factor):
        out = np.concatenate([x.data * factor] * times)
        seen.append({"threads": ctx.threads, "input": x.data.ctypes.data, "output": out.ctypes.data})
        return out

    @phi.register_kernel("repeat_rows_grad", backend="reference", dtypes=["float32"])
    def gradient(ctx, x, out_grad, *, times, factor):
        seen.append({"threads": ctx.threads})
        return out_grad.data.reshape(times, *x.shape).sum(axis=0) * factor

    return seen


def test_a_third_partys_op_is_a_torch_function(repeat_rows, prepare):
    function = prepare(lambda x: pt.repeat_rows(x, times=3, factor=0.5))
    for rows in (4, 7):
        x = torch.randn(rows, 2, requires_grad=True)
        assert_close(with_gradients(function(x), x), with_gradients((x / 2).repeat(3, 1), x))


def test_inputs_and_outputs_are_not_copied(host_only, repeat_rows):
    x = torch.randn(4, 2, requires_grad=True)
    out = pt.repeat_rows(x)
    assert (repeat_rows[0]["input"], repeat_rows[0]["output"]) == (x.data_ptr(), out.data_ptr())


def test_kernels_use_as_many_threads_as_torch(repeat_rows):
    torch.set_num_threads(3)
    pt.repeat_rows(torch.ones(2, requires_grad=True)).sum().backward()
    assert [call["threads"] for call in repeat_rows] == [3, 3]


def test_the_forwards_options_hold_for_a_backward_on_another_thread(repeat_rows, prepare):
    function = prepare(lambda x: pt.repeat_rows(x).sum())
    with phi.options(threads=5):
        loss = function(torch.ones(2, requires_grad=True))
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()
    assert [call["threads"] for call in repeat_rows] == [5, 5]


def test_torchs_request_for_determinism_passes_over_a_kernel_with_atomics(repeat_rows, prepare):
    register = phi.register_kernel("repeat_rows", backend="cpu", dtypes=["float32"], deterministic=False)
    register(lambda ctx, x, *, times, factor: np.zeros(2, np.float32))
    function = prepare(lambda x: pt.repeat_rows(x))
    assert function(torch.ones(1)).tolist() == [0, 0]
    with deterministic():
        assert function(torch.ones(1)).tolist() == [1, 1]


def test_autocast_runs_convolutions_low_and_promotes_other_ops(prepare, device):
    (features, indices), kernel = voxels(), torch.randn(3, 3, 3, 3, 2, requires_grad=True)
    x, edges = graph()

    def function(features, kernel, x):
        with torch.autocast(device, torch.bfloat16):
            conv = pt.sparse_conv3d(pt.Sparse(indices.T, features, (2, 7, 8, 9, 3)), kernel, subm=True)[0].values
            return conv, pt.graph_send_ue_recv(x.bfloat16(), torch.ones(20), edges[0], edges[1])[0], pt.relu(conv)

    with phi.options(backends=["reference"]):
        outputs = prepare(function)(features, kernel, x)
    assert [out.dtype for out in outputs] == [torch.bfloat16, torch.float32, torch.bfloat16]
    outputs[0].sum().backward()
    assert kernel.grad.dtype == torch.float32


def test_autocast_widens_the_inputs_of_an_op_with_no_half_kernel(repeat_rows, device):
    with torch.autocast(device, torch.bfloat16):
        assert pt.repeat_rows(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.float32


@pytest.mark.parametrize("loss", [torch.sum, lambda out: out.square().sum()])
def test_a_double_backward_is_a_clear_error(repeat_rows, loss):
    x, y = torch.rand(2, requires_grad=True), torch.rand(2, requires_grad=True)
    (x_grad,) = torch.autograd.grad(loss(pt.repeat_rows(x)), x, create_graph=True)
    with pytest.raises(RuntimeError, match="repeat_rows: double backward"):
        (x_grad.square().sum() + y.sum()).backward()


def test_a_backward_through_an_op_with_no_gradient_is_a_clear_error(acme_ops):
    acme.op("flat")(lambda x: x).kernel(lambda ctx, x: x.data * 0)
    with pytest.raises(RuntimeError, match=r"acme\.flat has no gradient"):
        pt.acme.flat(torch.ones(2, requires_grad=True)).sum().backward()


def test_an_output_may_be_edited_in_place_unless_its_gradient_reads_it():
    x, edges = graph()
    expected = with_gradients(pt.graph_send_recv(x, *edges)[0].relu(), x)
    assert_close(with_gradients(pt.graph_send_recv(x, *edges)[0].relu_(), x), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pt.graph_send_recv(x, *edges, pool_type="MAX")[0].mul_(2).sum().backward()


def test_views_and_other_integer_types_give_the_same_result():
    x, edges = graph()
    expected, _ = pt.graph_send_recv(x, *edges)
    foreign = edges.flip(1).cpu().numpy().astype(">i4")[:, ::-1]
    lazily_negated = torch.complex(x, -x).conj().imag
    for values in (x.T.contiguous().T, lazily_negated):
        for src, dst in (edges.T.contiguous().T, edges.to(torch.uint8), edges.tolist(), foreign):
            assert torch.equal(pt.graph_send_recv(values, src_index=src, dst_index=dst, pool_type="sum")[0], expected)


def test_torchs_sparse_tensors_go_in_and_come_out():
    (features, indices), kernel = voxels(), torch.randn(3, 3, 3, 3, 2, requires_grad=True)
    x = torch.sparse_coo_tensor(indices.T, features.requires_grad_(), (2, 7, 8, 9, 3), check_invariants=True)
    dense = torch.conv3d(x.to_dense().movedim(4, 1), kernel.permute(4, 3, 0, 1, 2), stride=2).movedim(1, 4)
    out, _ = pt.sparse_conv3d(x, kernel, strides=2)
    assert_close(out.to_dense(), dense)
    found = torch.autograd.grad(out.values().square().sum(), (features, kernel), retain_graph=True)
    assert_close(found, torch.autograd.grad(dense.square().sum(), (features, kernel)), rtol=1e-4, atol=1e-4)


def test_sparse_and_ragged_tensors_are_pytrees():
    ragged = pytree.tree_map_only(torch.Tensor, torch.Tensor.int, pt.Ragged(torch.ones(3), torch.tensor([0, 3])))
    assert ragged.offsets.dtype == torch.int32


def test_meta_tensors_give_shapes():
    edges = torch.empty(2, 9, dtype=torch.int64, device="meta")
    out, counts = pt.graph_send_recv(torch.empty(5, 4, device="meta"), *edges, out_size=7)
    assert (out.shape, counts.shape, out.is_meta) == ((7, 4), (7,), True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.mode("text"), "mode: x must be a torch tensor, got str"),
        (lambda: pt.mode(torch.ones(2), dim=0), "mode: unknown attribute 'dim'"),
        (lambda: pt.mode(None), "mode: x must be a tensor"),
        (lambda: pt.graph_send_recv(torch.ones(2), [0, 1], [0, -1]), r"dst_index\[1\] is -1"),
        (lambda: pt.graph_send_recv(torch.ones(2), torch.zeros(1), [0]), "src_index must be integers"),
        (lambda: pt.relu(pt.Sparse([[0]], torch.ones(1, 2), (4, 3))), "relu: x must have indices"),
        (lambda: pt.relu(pt.Sparse([[1, 1]], torch.ones(2, 3), (4, 3))), "duplicates"),
        (lambda: pt.relu(pt.Sparse([[0.5]], torch.ones(1, 3), (4, 3))), "indices must be integers"),
        (lambda: pt.relu(pt.Sparse([[0]], torch.ones(1, 3), 4)), r"relu: x.shape must be"),
        (lambda: pt.sequence_pool(pt.Ragged(torch.ones(3), [0, 2])), "sequence_pool: offsets must end at 3"),
        (lambda: pt.freeze(torch.ones(2)), "index must be a torch tensor of integers"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call()
