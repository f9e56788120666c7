"""The scatter functions under autograd, torch.func, TorchScript and torch.compile, and what a call costs."""

import inspect
import io
import pickle

import pytest
import torch
from bridge.support import with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch import reductions as ts
from phikernels_cpu.primitives import segments
from phikernels_cpu.runtime import threads

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")

DISTINCT = [name for name in ts.__all__ if "add" not in name and name not in ("scatter", "segment_coo", "segment_csr")]


@pytest.fixture
def on_reference(host_only):
    with phi.options(backends=["reference"]):
        yield


def source():
    return torch.randn(2, 5, dtype=torch.float64, requires_grad=True)


def index_for(name):
    if name == "gather_csr":
        return torch.tensor([[0, 1, 1, 3, 4, 6]])
    return torch.tensor([[0, 2, 2, 5], [1, 1, 3, 4]] if "csr" in name else [[0, 2, 0, 2, 2], [1, 1, 1, 3, 3]])


def first(result):
    return result[0] if isinstance(result, tuple) else result


def of_source(name):
    return lambda src: first(getattr(ts, name)(src, index_for(name)))


def test_all_25_functions_are_exported():
    assert len(ts.__all__) == 25
    assert all(getattr(pt, name) is getattr(ts, name) and name in pt.__all__ for name in ts.__all__)
    assert b"phikernels.torch.reductions\x94" in pickle.dumps(pt.scatter)


@pytest.mark.parametrize("name", DISTINCT)
def test_derivatives_match_finite_differences_in_both_modes_and_to_the_second_order(name, on_reference):
    assert gradcheck(of_source(name), source(), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(of_source(name), source(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", ["segment_mean_csr", "segment_max_csr", "gather_csr"])
def test_one_row_of_pointers_has_the_same_derivatives(name, on_reference):
    def function(src):
        return first(getattr(ts, name)(src, torch.tensor([0, 1, 2])))

    src = source()
    assert gradcheck(function, src, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, src, check_fwd_over_rev=True, fast_mode=True)
    assert_close(torch.func.jacfwd(function)(src), torch.autograd.functional.jacobian(function, src))


@pytest.mark.parametrize("name", ["scatter_sum", "scatter_mean", "scatter_mul", "scatter_max", "scatter_logsumexp"])
def test_what_out_held_has_a_gradient(name, on_reference):
    def into(src, held):
        return first(getattr(ts, name)(src, index_for(name), out=held.clone()))

    assert gradcheck(into, (source(), source()), fast_mode=True)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_there_are_derivatives_of_every_order(reduce):
    x = torch.tensor([2.0], requires_grad=True)
    value = ts.scatter(x, torch.tensor([1]), reduce=reduce).pow(5).sum()
    for expected in (80, 160, 240, 240, 120):
        (value,) = torch.autograd.grad(value, x, create_graph=True)
        assert value.item() == expected


def test_a_force_field_trains_on_its_forces():
    x, weight = torch.tensor([1.0, 2, 3], requires_grad=True), torch.ones((), requires_grad=True)
    energy = pt.scatter(weight * x**2, torch.tensor([0, 0, 1])).sum()
    (forces,) = torch.autograd.grad(energy, x, create_graph=True)
    assert torch.autograd.grad(forces.sum(), weight)[0] == 12


def test_a_product_has_its_hessian_at_zeros():
    x = torch.tensor([0.0, 0, 3])
    hessian = torch.autograd.functional.hessian(lambda x: ts.scatter_mul(x, torch.tensor([0, 0, 0])).sum(), x)
    assert hessian.tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]


def test_segments_without_spread_or_terms_have_finite_gradients():
    src, index = torch.tensor([1.0, 2, 2, -torch.inf], requires_grad=True), torch.tensor([0, 2, 2, 3])
    assert torch.autograd.grad(ts.scatter_std(src[:3], index[:3]).sum(), src)[0].tolist() == [0] * 4
    assert torch.autograd.grad(ts.scatter_logsumexp(src, index, eps=0).sum(), src)[0].tolist() == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize("name", DISTINCT)
def test_torch_func_gives_each_samples_gradient_and_the_hessian(name, on_reference):
    def loss(src):
        return of_source(name)(src).sin().sum()

    sources = [source() for _ in range(3)]
    expected = torch.stack([torch.autograd.grad(loss(src), src)[0] for src in sources])
    assert_close(torch.func.vmap(torch.func.grad(loss))(torch.stack(sources)), expected)
    assert_close(torch.func.hessian(loss)(sources[0]), torch.autograd.functional.hessian(loss, sources[0]))


@pytest.mark.parametrize("name", ["scatter_max", "scatter_mean", "scatter_softmax", "segment_max_csr", "gather_coo"])
def test_vmap_takes_a_batch_of_indexes(name, on_reference):
    src, index, sizes = source(), index_for(name), {"dim_size": 4} if name.startswith("scatter") else {}

    def function(src, index):
        return getattr(ts, name)(src, index, **sizes)

    assert_close(torch.func.vmap(function)(src, index), function(src, index))


def test_under_vmap_an_index_out_of_range_does_not_reach_another_batch():
    with pytest.raises(phi.OutOfRangeError):
        torch.func.vmap(lambda src: ts.scatter_sum(src, torch.tensor([[2], [0]]), dim_size=2))(torch.ones(3, 2, 1))


@pytest.mark.parametrize("indptr", [[0, 10**9, 2], [[0, 10**9, 2]]])
def test_a_traced_call_refuses_pointers_that_decrease(indptr):
    with pytest.raises(phi.InvalidArgumentError):
        torch.func.grad(lambda src: ts.segment_csr(src, torch.tensor(indptr)).sum())(torch.ones(2, 2))


@pytest.mark.parametrize("name", ts.__all__)
def test_a_script_can_be_saved_and_has_gradients(name, on_reference):
    function, saved, src = getattr(ts, name), io.BytesIO(), source()
    torch.jit.save(torch.jit.script(function), saved)
    script = torch.jit.load(io.BytesIO(saved.getvalue()))
    # A saved function loses its defaults.
    defaults = [each.default for each in inspect.signature(function).parameters.values()][2:]
    found = with_gradients(first(script(src, index_for(name), *defaults)), src)
    assert_close(found, with_gradients(of_source(name)(src), src))


def test_a_script_keeps_a_call_that_only_writes_to_out():
    @torch.jit.script
    def twice(src, index):
        out = src.new_zeros(2)
        pt.scatter(src, index, out=out)
        pt.scatter(src, index, out=out)
        return out

    # TorchScript optimises a function only after it has run.
    assert [twice(torch.ones(3), torch.tensor([0, 1, 1])).tolist() for _ in range(3)] == [[2, 4]] * 3


@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_a_trace_follows_the_sizes_of_later_inputs(tracer):
    def network(src, index, indptr):
        largest, positions = ts.scatter_max(src, index, 0)
        return largest, positions, pt.scatter(src, index, 0, dim_size=src.size(0)), pt.segment_csr(src, indptr)

    example, later = ((torch.randn(n, 2), torch.arange(n) // 2, torch.arange(n - 1)) for n in (4, 7))
    traced = torch.jit.trace(network, example) if tracer == "jit" else torch.fx.symbolic_trace(network)
    assert_close(traced(*later), network(*later))


def test_one_compiled_graph_serves_every_size(on_reference):
    def network(src, index, indptr):
        size = indptr.shape[0] - 1
        largest, positions = ts.scatter_max(src.t(), index.expand_as(src.t()).contiguous(), 1, dim_size=size)
        weighted = ts.scatter_softmax(src, index, 0) * ts.gather_coo(ts.segment_mean_csr(src, indptr), index)
        return ts.scatter_mul(weighted, index, 0, (largest + positions).t().clone())

    compiled = torch.compile(network, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, (rows, size) in enumerate([(9, 4), (14, 6)]):
        src, index = torch.randn(rows, 3, requires_grad=True), torch.randint(size, (rows,))
        indptr = torch.randint(rows, (size + 1,)).sort().values
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            out = compiled(src, index, indptr)
        assert_close(with_gradients(out, src), with_gradients(network(src, index, indptr), src))


@pytest.mark.parametrize(("reduce", "extra_bytes"), [("sum", 0), ("mean", 4 * 10), ("max", 4 * 10 * 64)])
def test_backward_keeps_only_the_index_and_the_counts_or_winners(reduce, extra_bytes):
    src, index, saved = torch.randn(1000, 64, requires_grad=True), torch.arange(1000) % 10, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        pt.scatter(src, index[:, None].expand_as(src), 0, reduce=reduce)
    assert extra_bytes <= sum(saved) <= extra_bytes + index.nbytes


def test_the_memory_of_a_softmax_follows_its_rows():
    src, index = torch.zeros(3, 64), torch.tensor([0, 2**31 - 2, 0])
    assert ts.scatter_softmax(src, index, 0)[:, 0].tolist() == [0.5, 1, 0.5]
    with pytest.raises(phi.OutOfRangeError, match=r"scatter_log_softmax: index\[1\]"):
        ts.scatter_log_softmax(src, index, 0, dim_size=10**9)


def test_a_softmax_is_one_op_that_a_plugins_kernel_could_serve():
    with phi.trace() as calls:
        of_source("scatter_softmax")(source()).square().sum().backward()
    assert [call.key.op for call in calls] == ["segment_softmax", "segment_softmax_grad"]


def test_a_softmax_may_be_edited_in_place():
    src = source()
    expected = with_gradients(of_source("scatter_softmax")(src) * 2, src)
    assert_close(with_gradients(of_source("scatter_softmax")(src).mul_(2), src), expected)


def test_results_may_be_edited_in_place():
    src = torch.tensor([1.0, 3, 2], requires_grad=True)
    largest, positions = ts.scatter_max(src, torch.tensor([0, 0, 1]))
    positions.zero_()
    assert torch.autograd.grad(largest.mul_(2).sum(), src)[0].tolist() == [0, 2, 2]


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_small_scatter_is_one_op_each_way_with_no_sort_and_no_threads(reduce, monkeypatch, host_only):
    monkeypatch.delattr(segments, "group")
    monkeypatch.delattr(threads, "run_jobs")
    src = torch.randn(9000, 64, requires_grad=True)
    with phi.options(threads=4), phi.trace() as records:
        pt.scatter(src, torch.randint(3000, (9000,)), 0, reduce=reduce).sum().backward()
    assert [each.key[:2] for each in records] == [("segment_reduce", "cpu"), ("segment_reduce_grad", "cpu")]


@pytest.mark.parametrize("name", ["segment_mean_csr", "segment_max_csr", "gather_csr"])
def test_one_row_of_pointers_is_never_sorted(name, monkeypatch, host_only):
    monkeypatch.delattr(segments, "group")
    src, indptr = torch.randn(20_000, 64, requires_grad=True), torch.arange(20_001)
    assert_close(with_gradients(first(getattr(ts, name)(src, indptr)), src), with_gradients(src * 1, src))


def test_no_function_uses_torchs_own_scatter(on_reference):
    used = set()

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.add(function.name())
            return function(*args, **kwargs or {})

    with Watcher():
        for name in DISTINCT:
            of_source(name)(source()).sum().backward()
    assert "phikernels::segment_reduce" in used
    assert not [name for name in used if name.startswith(("aten::scatter", "aten::index", "aten::gather"))]
