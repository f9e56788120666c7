import pytest
import torch
from bridge.support import attention, graph, sparse_tensor, strided_network, voxels, with_gradients
from torch._inductor import config as inductor_config
from torch.testing import assert_close

import phikernels as phi
import phikernels.torch as pt
import phikernels.torch.nn as sparse_nn


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_one_graph_serves(function, backend, calls, leaves_of, **tolerances):
    network = compiled(function, backend, dynamic=True)
    for number, inputs in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            out = network(*inputs)
        leaves = leaves_of(*inputs)
        assert_close(with_gradients(out, *leaves), with_gradients(function(*inputs), *leaves), **tolerances)


def test_one_compiled_graph_network_serves_every_size():
    assert_one_graph_serves(attention, "aot_eager", [graph(8, 20), graph(11, 37), graph(30, 14)], lambda x, edges: [x])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_strided_network_serves_every_size(compiler):
    model = strided_network()

    def forward(features, indices):
        return model(sparse_tensor(features, indices)).features

    # Inductor would otherwise compile a probe for each vector instruction set.
    with inductor_config.patch({"cpp.vec_isa_ok": False}):
        calls = map(voxels, (60, 95, 21))
        assert_one_graph_serves(
            forward, compiler, calls, lambda *inputs: list(model.parameters()), rtol=1e-4, atol=1e-4
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
def test_inductor_keeps_in_place_calls_lists_and_the_forwards_options(host_only, acme_ops):
    def step(param, x):
        pt.acme.sgd_(param[1:], pt.acme.fill(shape=[2]), rate=2)
        first, second = pt.acme.unstack(pt.acme.stack([x, x]))
        return pt.acme.product(first, second)

    param, x = torch.zeros(3), torch.tensor([3.0], requires_grad=True)
    with inductor_config.patch({"cpp.vec_isa_ok": False}), phi.options(backends=["reference"]):
        out = compiled(step, "inductor")(param, x)
    with phi.options(backends=["cpu"]):
        out.backward()
    assert (param.tolist(), out.item(), x.grad.item()) == ([0, -2, -2], 9, 6)


def test_sparse_tensors_pass_between_eager_and_compiled_layers():
    down = sparse_nn.SparseConv3d(3, 3, 3, 2, indice_key="down", record_voxel_count=True)
    first, up, x = (
        sparse_nn.SubMConv3d(3, 3, 3),
        sparse_nn.SparseInverseConv3d(3, 3, 3, "down"),
        sparse_tensor(*voxels()),
    )
    coarse = compiled(down)(first(x))
    assert down.max_num_voxels_during_training.item() == len(coarse.indices)
    assert_close(up(coarse).dense(), up(down(first(x))).dense())


def test_sizes_that_depend_on_the_data_can_be_compared_and_normalised():
    norm, (features, indices), kernel = torch.nn.BatchNorm1d(64), voxels(), torch.randn(2, 2, 2, 3, 64)

    def forward(features):
        x = pt.Sparse(indices.T, features, (2, 7, 8, 9, 3))
        total = pt.add(pt.sparse_conv3d(x, kernel, strides=2)[0], pt.sparse_conv3d(x, kernel.cos(), strides=2)[0])
        torch._check(total.values.shape[0] > 1)
        return pt.scatter(norm(total.values), total.indices[0], dim=0, reduce="max")

    features.requires_grad_()
    assert_close(*(with_gradients(each(features), features) for each in (compiled(forward), forward)))


def test_ragged_tensors_and_reductions_compile():
    (x, edges), levels = graph(), (torch.tensor([0, 1, 3]), torch.tensor([0, 5, 5, 8]))

    def forward(x):
        outer, _ = pt.sequence_pool(pt.Ragged(x, levels), pooltype="max", pad_value=-1.5)
        segments = pt.segment_csr(x, levels[0], reduce="min") + pt.scatter(x, edges[0, :8] % 2, 0, dim_size=2)
        return pt.sequence_pool(outer)[0] + segments + pt.mode(x, axis=0)[0]

    assert_close(with_gradients(compiled(forward)(x), x), with_gradients(forward(x), x))


def test_a_graph_break_inside_a_layer_changes_no_result():
    layer, x = sparse_nn.SparseConv3d(3, 2, 3, 2), sparse_tensor(*voxels())
    broken = torch.compile(layer, backend="eager")
    assert_close(*(with_gradients(each(x).dense(), layer.weight) for each in (broken, layer)))


def test_a_compiled_step_may_call_the_backward_of_an_eager_forward():
    (x, edges), step = graph(), torch.compile(lambda out: out.sum().backward(), backend="eager")
    expected = torch.autograd.grad(attention(x, edges).sum() + pt.relu(pt.Ragged(x, [0, 8])).values.sum(), x)
    step(attention(x, edges) + pt.relu(pt.Ragged(x, [0, 8])).values)
    assert_close((x.grad,), expected)


def test_a_compiled_call_still_checks_its_indexes():
    x, edges = graph()
    network = compiled(lambda x, edges: pt.graph_send_recv(x, edges[0], edges[1])[0])
    with pytest.raises(phi.OutOfRangeError, match="src_index"):
        network(x, edges + 8)


def test_a_compiled_function_may_write_to_its_callers_dictionary_before_a_call():
    def run(batch):
        batch["doubled"] = batch["x"] * 2
        return pt.gather_coo(batch["doubled"], batch["ids"])

    x, ids = torch.randn(3, 2), torch.tensor([0, 0, 2])
    assert torch.equal(compiled(run)({"x": x, "ids": ids}), x[ids] * 2)


def test_an_exported_program_takes_other_edges():
    class Network(torch.nn.Module):
        def forward(self, x, edges):
            return attention(x, edges)

    program, other = torch.export.export(Network(), graph()).module(), graph()
    assert_close(program(*other), attention(*other))


def test_activation_checkpointing_gives_the_same_gradients():
    x, edges = graph()
    out = torch.utils.checkpoint.checkpoint(attention, x, edges, use_reentrant=False)
    assert_close(with_gradients(out, x), with_gradients(attention(x, edges), x))
