"""Lists, in-place ops, views, ops with no tensor, PHI's attribute types, and every dtype and layout."""

import pickle

import numpy as np
import pytest
import torch
from bridge import acme
from bridge.support import RecordOps, graph, voxels, with_gradients
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import phikernels as phi
import phikernels.torch as pt

pytestmark = pytest.mark.usefixtures("acme_ops")


def test_a_namespace_and_dispatch_reach_the_same_op(prepare):
    x = torch.randn(3)
    function = prepare(lambda: (pt.acme.product(x, x), pt.dispatch("acme.product", x, y=x), pt.dispatch("phi.relu", x)))
    found = function()
    assert_close(found, (x * x, x * x, x.relu()))


def test_a_namespace_lists_its_ops_and_their_functions_can_be_pickled():
    assert "product" in dir(pt.acme) and {"acme", "nn"} <= set(dir(pt))
    assert pickle.loads(pickle.dumps(pt.acme.product)) is pt.acme.product
    with pytest.raises(phi.UnknownOpError, match=r"acme\.product"):
        pt.dispatch("acme.prodcut")


def test_an_op_does_not_take_the_name_of_one_of_the_bridges_functions():
    phi.define_op("scatter_add")(lambda x: x)
    phi.register_kernel("scatter_add", backend="reference", dtypes=acme.FLOATS)(lambda ctx, x: x.data + 1)
    assert pt.scatter_add(torch.ones(2), torch.tensor([0, 0])) == pt.dispatch("scatter_add", torch.ones(1)) == 2


def test_attributes_and_outputs_may_have_any_name(prepare):
    scaled = acme.op("scaled", outputs=("the result", "größe"))(lambda x, *, maß: (x, x))
    scaled.kernel(lambda ctx, x, *, maß: (x.data * maß,) * 2)
    assert prepare(lambda x: pt.acme.scaled(x, maß=3)[1])(torch.ones(1)) == 3


def test_lists_go_in_and_come_out_with_gradients(prepare):
    x, y = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3, requires_grad=True)

    def function(x, y, stack, unstack):
        first, _, third = unstack(stack((x, y.detach(), y * x)))
        return first * third

    found = prepare(lambda x, y: function(x, y, pt.acme.stack, pt.acme.unstack))(x, y)
    assert_close(with_gradients(found, x, y), with_gradients(function(x, y, torch.stack, torch.unbind), x, y))


def test_a_list_may_mix_dense_sparse_and_ragged_members(prepare):
    @acme.op("doubled", outputs=("outs",))
    def doubled(xs: list[phi.Meta]) -> list[phi.Meta]:
        return xs

    doubled.kernel(lambda ctx, xs: [x.with_values(x.data * 2) for x in xs])
    values, sites, offsets = torch.randn(2, 3), torch.tensor([[4, 1]]), torch.tensor([0, 2])

    def members(values):
        return [values, pt.Sparse(sites, values, (5, 3)), values, pt.Ragged(values, offsets), values]

    assert_close(prepare(lambda values: pt.acme.doubled(members(values)))(values), members(values * 2))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2]])
def test_an_in_place_op_writes_the_callers_memory_and_moves_its_version(prepare, view):
    whole, steps = torch.randn(3, 4), torch.zeros(1)
    expected, version = whole.clone(), whole._version
    view(expected).sub_(0.5)

    def step(param, steps):
        pt.acme.sgd_(param, torch.ones_like(param), steps, rate=0.5)

    prepare(step)(view(whole), steps)
    assert_close((whole, steps), (expected, torch.ones(1)))
    assert whole._version > version


def test_an_in_place_op_returns_its_argument_and_serves_an_optimiser(prepare):
    param = torch.nn.Parameter(torch.ones(2))
    with torch.no_grad():
        assert prepare(lambda param: pt.acme.sgd_(param, param * 2, rate=1))(param) is param
    assert param.tolist() == [-1, -1]


def test_a_scalar_attribute_may_change_with_its_tensor(prepare):
    param, step = torch.zeros(1), prepare(lambda param, rate: pt.acme.sgd_(param, torch.ones(1), rate=rate))
    for rate in (0.25, 2.0):
        step(param, torch.tensor(rate))
    assert param == -2.25


def test_an_in_place_op_writes_lists_sparse_values_and_lazily_negated_views(prepare):
    dense, sparse = torch.ones(2), pt.Sparse(torch.tensor([[3, 0]]), torch.ones(2, 1), (4, 1))
    prepare(lambda dense, sparse: pt.acme.halve_each_([dense, sparse]))(dense, sparse)
    assert dense.tolist() == sparse.values.flatten().tolist() == [0.5, 0.5]
    numbers = torch.tensor([2 + 4j])
    pt.acme.halve_each_([numbers.conj().imag])
    assert numbers.tolist() == [2 + 2j]


def test_an_in_place_op_has_a_gradient_on_a_view_too(prepare):
    def function(x, square_):
        y = x * 3
        square_(y[:, 1:])
        return y

    x = torch.randn(2, 3, requires_grad=True)
    found = prepare(lambda x: function(x, pt.acme.square_))(x)
    assert_close(with_gradients(found, x), with_gradients(function(x, torch.square_), x))


def test_autograd_notices_an_in_place_op():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        pt.acme.square_(x.mul(2).detach().requires_grad_())
    out = x.exp()
    pt.acme.square_(out.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_in_place_op_keeps_its_argument_under_autocast_and_vmap():
    x = torch.full((2, 3), 3.0)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.vmap(pt.acme.square_)(x)
    assert (x == 9).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pt.acme.square_([1.0]), r"acme\.square_: x is written in place, so it must be a torch tensor"),
        (lambda: pt.acme.square_(pt.freeze(torch.arange(2))), "must be a torch tensor, got FrozenIndex"),
        (lambda: pt.acme.square_(torch.ones(1).expand(3)), "broadcast view"),
        (lambda: pt.acme.stack(torch.ones(2, 2)), "xs must be a list of tensors"),
        (lambda: pt.acme.stack([torch.ones(2), None]), r"xs\[1\] must be a tensor"),
        (lambda: pt.acme.fill(shape=2, place="moon"), r"acme\.fill: place: unknown place"),
        (lambda: pt.relu(torch.empty(2, dtype=torch.bits8)), "relu: x cannot be shared"),
        (lambda: pt.acme.fill(shape=[2.5]), "shape must be a sequence of integers"),
    ],
)
def test_bad_input_is_a_clear_error(call, message):
    with pytest.raises(phi.InvalidArgumentError, match=message):
        call()


def test_a_view_shares_memory_and_version_with_its_input(host_only):
    x = torch.zeros(3, 2)[1:]
    version, (_, second) = x._version, pt.acme.unstack(x)
    second.add_(1)
    assert x.tolist() == [[0, 0], [1, 1]] and x._version > version


def test_a_traced_op_returns_no_memory_twice_and_none_of_its_inputs():
    acme.op("same", outputs=("x", "new", "again"))(lambda x: (x,) * 3).kernel(lambda ctx, x: (x, *[x.data + 1] * 2))
    x = torch.ones(2, 2)
    with RecordOps():
        *outputs, last = *pt.acme.unstack(x), *pt.acme.same(x)
    for out in outputs:
        out.zero_()
    assert x.all() and last.all()


@pytest.mark.parametrize(
    "attrs",
    [
        {"shape": (2, 3), "value": 2, "dtype": torch.bfloat16, "place": torch.device("cpu")},
        {"shape": [2, 3], "value": 2.0, "dtype": "BFloat16", "place": "CPU"},
        {"shape": torch.Size([2, 3]), "value": np.int64(2), "dtype": "bfloat16"},
        {"shape": range(2, 4), "value": torch.tensor(2.0), "dtype": "bfloat16"},
    ],
)
def test_an_op_with_no_tensor_takes_every_spelling_of_its_attributes(prepare, attrs):
    expected = torch.full((2, 3), 2, dtype=torch.bfloat16, device="cpu" if "place" in attrs else None)
    assert_close(prepare(lambda: pt.acme.fill(**attrs))(), expected)


def test_a_shape_attribute_stays_symbolic():
    def function(x):
        return x + pt.acme.fill(shape=x.shape, dtype=x.dtype).to(x.device)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(torch.zeros(2, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(torch.zeros(4, 5)), torch.ones(4, 5))


def test_attributes_reach_a_kernel_as_they_were_given(prepare):
    seen = []

    @acme.op("attributes")
    def attributes(x, *, real: float = 1.0, axis: int | None = 0, some: int | tuple[int, ...] = 1, text="a b", other):
        return x

    attributes.kernel(lambda ctx, x, **attrs: seen.append(repr(attrs)) or x.data.copy())
    for given in ({"other": 1}, {"real": 2, "axis": None, "some": (3,), "text": "it's", "other": [("a", 1.5), None]}):
        prepare(lambda x, given=given: pt.acme.attributes(x, **given))(torch.ones(1))
        assert seen.pop() == repr({"real": 1.0, "axis": 0, "some": 1, "text": "a b"} | given)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
def test_two_calls_of_a_random_op_are_not_merged(host_only):
    def function(x):
        return x * pt.acme.noise(size=4) - x * pt.acme.noise(size=4)

    compiled = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    assert compiled(torch.ones(4, requires_grad=True)).all()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.complex64, torch.uint16])
def test_every_dtype_of_torch_crosses(host_only, prepare, dtype):
    acme.op("reversed", dtypes=[dtype])(lambda x: x).kernel(lambda ctx, x: x.data[::-1])
    found = prepare(lambda x: pt.acme.reversed(x))(torch.tensor([0.0, 1.0, 1.0]).to(dtype))
    assert found.dtype == dtype and found.tolist() == [1, 1, 0]


def test_an_output_of_a_dtype_that_torch_only_names_is_refused(host_only):
    acme.op("nibbles")(lambda x: phi.Meta(x.shape, "int4")).kernel(lambda ctx, x: x.data.astype("int4"))
    with pytest.raises(phi.InvalidArgumentError, match="torch names the dtype int4, but cannot hold"):
        pt.acme.nibbles(torch.ones(2))


def test_an_output_named_rulebook_is_a_tensor(prepare):
    acme.op("named", outputs=("out", "rulebook"))(lambda x: (x, x)).kernel(lambda ctx, x: (x.data + 1, x.data + 2))
    assert prepare(lambda x: pt.acme.named(x)[1])(torch.zeros(1)).item() == 2


@pytest.mark.parametrize(
    ("rule", "expected"), [("lower", torch.bfloat16), ("promote", torch.float16), ("float32", torch.float32)]
)
def test_autocast_follows_the_ops_rule_and_not_its_names(rule, expected):
    dtypes = ["float32", "float16", "bfloat16"]
    acme.op("cast", dtypes, autocast=rule)(lambda kernel: kernel).kernel(lambda ctx, kernel: kernel.data.copy())
    x = torch.ones(1, dtype=torch.float16)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert pt.acme.cast(x).dtype == expected


def test_flop_counter_mode_applies_an_ops_rule_to_its_data():
    counted = acme.op("counted", flops=lambda x, *, each: each * np.count_nonzero(x.numpy()))
    counted(lambda x, *, each=3: x).kernel(lambda ctx, x, *, each: x)
    function, x = pt.acme.counted, torch.tensor([1.0, 0.0, 2.0])
    with FlopCounterMode(display=False) as counter:
        function(x)
        function(x, each=10.0)
    assert counter.get_total_flops() == 26


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_sparse_matrices_have_gradients(layout, compiled):
    dense, y = torch.tensor([[0.0, 2, 0], [3, 0, -4]], requires_grad=True), torch.randn(3, 2, requires_grad=True)
    kept = pt.relu(dense.to_sparse(layout=layout))
    assert kept.layout == layout
    product = torch.compile(lambda x, y: pt.sparse_matmul(x, y), backend="aot_eager", disable=not compiled)
    assert_close(with_gradients(product(kept, y), dense, y), with_gradients(dense.relu() @ y, dense, y))


def test_explain_takes_what_the_bridge_takes():
    (features, indices), (x, edges) = voxels(), graph()
    sparse = pt.Sparse(pt.freeze(indices.T), features.requires_grad_(), (2, 7, 8, 9, 3))
    assert phi.explain("relu", sparse).kernel.key.op == "relu"
    assert phi.infer("relu", sparse).nnz == 60
    assert phi.infer("sequence_pool", pt.Ragged(x, [0, 3, 8]))[0].shape == (2, 4)
    assert phi.explain("graph_send_recv", x, *map(pt.freeze, edges)).kernel.key.dtype == "float32"
