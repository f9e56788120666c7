"""Tensors on a plugin's device behave as on the CPU. test_device.py runs this file, with the place named in CHIP."""

import contextvars
import copy
import gc
import io
import os
import pickle
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from aten import chips
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch import internals
from phikernels.torch.aten import schemas
from tools import opinfo

IS_SCAFFOLD = os.environ.get("CHIP", "scaffold") == "scaffold"
chips.install(os.environ.get("CHIP", "scaffold"))
# Autograd counts its threads at the first backward pass.
torch.ones(1, requires_grad=True).backward() if IS_SCAFFOLD else None
pt.use_device("chip")

SOME = "tanh tanh_backward add.Tensor mul.Tensor addmm mm sum relu_ native_batch_norm convolution _foreach_add_.List"


def give_kernels(names):
    for name in names.split():
        opinfo.mirror(f"aten.{name}", "chip")


@pytest.fixture(autouse=True)
def quietly(scratch_registry):
    with phi.options(fallback="allow"):
        yield


@pytest.fixture(params=["host", "kernels"])
def alike(request):
    """Gives a function that runs `run(device)` on the CPU and on the chip, and compares the results."""
    give_kernels(SOME * (request.param == "kernels"))

    def compare(run, **how):
        results = []
        for device in ("cpu", "chip"):
            torch.manual_seed(0)
            results.append(run(device))
        assert all(each.device.type == "chip" for each in opinfo.leaves(results[1]) if isinstance(each, torch.Tensor))
        torch.testing.assert_close(results[1], results[0], **{"check_device": False, "check_stride": True} | how)

    return compare


def grid(device):
    return torch.arange(24.0).reshape(4, 6).div(24).to(device)


def writes_to_views(device):
    x = grid(device)
    row, column, flat = x[1], x.t()[2], x.view(-1)
    row.tanh_()
    column += x[:, 0]
    flat[::5] = 7
    x.diagonal().zero_()
    x[2:].relu_().mul_(x[0].clone())
    x[x > 5] = -1
    x[:, torch.tensor([0, 5])] += 1
    x[3].view(torch.int32).neg_()
    x.t().copy_(torch.tanh(x.t()))
    return x, row, column, flat, x.tanh()


def resizes(device):
    x = grid(device).tanh()
    before = x[0]
    x.resize_(8, 6)[4:] = 3
    before.add_(1)
    other = torch.empty(0, device=device).set_(x.untyped_storage(), 2, (3, 2), (1, 6))
    other.mul_(2)
    return x, before, other, other.tanh(), x.t_().unsqueeze_(0), x.untyped_storage().nbytes()


def outs(device):
    x, out, values, indices = (
        grid(device),
        torch.empty(0, device=device),
        grid(device),
        torch.empty(0, device=device).long(),
    )
    assert torch.tanh(x.t(), out=out) is out
    torch.add(x[0], 1, out=x[1])
    torch.max(x, 0, out=(values[2], indices))
    return x, out, values, indices, torch.add(x, 1, out=torch.empty(4, 6, device=device).double())


def promotions(device):
    x, n = grid(device), torch.arange(6, device=device)
    return x + n, n * 0.5, n + True, x + torch.tensor(2.0).double(), x.half() * 1e-3 * 1e5, 2 - n, n % 4, n // 2.5


def lazy_flags(device):
    z = torch.complex(grid(device), grid(device) + 1)
    z.conj().imag[0].add_(1)
    return z, z.conj() @ z.t(), z.conj().clone(), z.conj().imag.tanh(), torch.view_as_real(z).sum()


def channels_last(device):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Tanh(), nn.MaxPool2d(2))
    model.to(device, memory_format=torch.channels_last)
    y = model(torch.randn(2, 3, 8, 8).to(device, memory_format=torch.channels_last))
    y.square().sum().backward()
    return y, model.eval()(y.new_ones(1, 3, 8, 8)), model[0].weight.grad, [*model.buffers()]


def random_numbers(device):
    x = torch.randn(5, device=device, requires_grad=True)
    y = checkpoint(lambda t: F.dropout(t.tanh(), 0.5), x, use_reentrant=False)
    drawn = torch.rand_like(x), torch.randperm(5, device=device), torch.multinomial(x.exp(), 2)
    return y, torch.autograd.grad(y.sum(), x), drawn, grid(device)[1].normal_(), grid(device).bernoulli()


def recurrent(device):
    layers = [kind(3, 4, 2).to(device) for kind in (nn.LSTM, nn.GRU)]
    x = torch.randn(5, 2, 3).to(device).requires_grad_()
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
    outputs = [layer(each)[0].data if each is packed else layer(each)[0] for layer in layers for each in (x, packed)]
    return outputs, torch.autograd.grad(sum(each.sum() for each in outputs), x)


@torch.no_grad()
def padded_encoder(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1).eval().to(device)
    return encoder(grid(device).view(2, 2, 6), src_key_padding_mask=torch.tensor([[0, 1], [0, 0]], device=device) > 0)


def under_autocast(device):
    layer, x = nn.Linear(6, 3).to(device), grid(device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
        loss = F.mse_loss(y, x[:, :3])
    return y, loss, torch.autograd.grad(loss, layer.weight)


def in_inference_mode(device):
    x = grid(device)
    with torch.inference_mode():
        y = F.layer_norm(x.tanh(), [6]).reshape(-1)
        y[::2] += 1
    return y, y.is_inference(), x.is_inference()


def transformed(device):
    x = grid(device)
    return torch.vmap(torch.func.grad(lambda t: t.tanh().sum()))(x), torch.func.jvp(torch.tanh, (x,), (x,))


def stored(device):
    x = grid(device).tanh()
    file = io.BytesIO()
    torch.save([x, x[1]], file)
    copies = copy.deepcopy([x, x[1]]), torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps([x, x.t()]))
    for _, part in copies:
        part.add_(1)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[1].tolist() == x[1].tolist()
    return x, copies


PROGRAMS = [writes_to_views, resizes, outs, promotions, lazy_flags, channels_last, random_numbers, recurrent]
PROGRAMS += [padded_encoder, under_autocast, in_inference_mode, transformed, stored]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_the_cpus_results(alike, program):
    alike(program, check_stride=program is not recurrent)


@pytest.mark.parametrize("how", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_made_before_the_move_trains_tied_weights(alike, how):
    def train(device):
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        model[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, **how)
        model.to(device)
        for _ in range(2):
            optimizer.zero_grad()
            model(grid(device)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        assert model[2].weight is model[0].weight
        return [*model.parameters()]

    alike(train)


def test_the_registrys_own_ops_take_the_devices_tensors(alike):
    def run(device):
        x, index = grid(device).requires_grad_(), torch.tensor([0, 2, 2, 1], device=device)
        sums = [pt.graph_send_recv(x.t()[:4], index, index.flip(0))[0] for _ in range(2)]
        peaks = pt.scatter_max(x, index, dim=0)
        written = grid(device).tanh()
        # The host can write to a place only if that has `assign`.
        if IS_SCAFFOLD:
            pt.dispatch("add_", written[1:, ::2], x.detach()[1:, :3])
        sites = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 3, 0, 0], [0, 2, 1, 1]], dtype=torch.int32)
        layer = pt.nn.SubMConv3d(6, 2, 3).to(device)
        features = layer(pt.nn.SparseConvTensor(x, sites.to(device), [4, 4, 4], 1)).features
        loss = sums[0].square().sum() + peaks[0].sum() + features.sum()
        return sums, peaks, written, features, torch.autograd.grad(loss, [x, layer.weight])

    alike(run, check_stride=False)


def test_printing_and_reading_need_no_kernel():
    with phi.options(fallback="error"):
        x = torch.tensor([1.5, 2], device="chip", requires_grad=True)
        assert repr(x) == "tensor([1.5000, 2.0000], device='chip:0', requires_grad=True)"
        assert (x.tolist(), f"{x[0]:.1f}", x.to("cpu", non_blocking=True).sum().item()) == ([1.5, 2], "1.5", 3.5)
        assert torch.ones_like(x).long().expand(2, 2).contiguous().fill_(3).tolist() == [[3, 3], [3, 3]]
    with pytest.raises(TypeError, match="cpu"):
        x.detach().numpy()


def test_a_data_loader_may_ask_for_pinned_memory():
    (batch,) = torch.utils.data.DataLoader(torch.arange(3), batch_size=3, pin_memory=True)
    assert batch.to("chip", non_blocking=True).tolist() == [0, 1, 2]


def test_data_stays_on_the_device_between_kernels():
    def product(ctx, self, mat2):
        return type(self.data)(self.data.memory @ mat2.data.memory, *[0] * IS_SCAFFOLD)

    phi.register_kernel("aten.mm", backend="chip", dtypes="float32")(product)
    x, weight = grid("chip"), torch.eye(6).to("chip")
    if not IS_SCAFFOLD:
        # Such a place transposes by way of the host, once.
        x @ weight.t()
    chips.transfers.clear()
    with phi.options(fallback="error"):
        y = x @ weight.t() @ weight
        if IS_SCAFFOLD:
            y[1:] = (y.t().contiguous().t().double().float() @ weight)[1:]
    assert not chips.transfers
    assert y.tolist() == grid("cpu").tolist()


def test_a_fallback_follows_the_option_and_shows_in_traces():
    x = grid("chip")
    with phi.options(fallback="error"), pytest.raises(phi.KernelNotFoundError, match=r"a kernel for aten\.sin,"):
        x.sin_()
    assert x.tolist() == grid("cpu").tolist()
    with phi.options(fallback="warn"), phi.trace() as calls, pytest.warns(phi.FallbackWarning, match="aten.sinh"):
        x.sinh()
    assert [(call.key.op, call.key.backend, call.fallback) for call in calls] == [("aten.sinh", "reference", True)]


def test_a_decomposition_serves_only_if_the_backend_has_all_its_parts():
    def ops():
        with phi.trace() as calls:
            y = F.silu(grid("chip").t())
        torch.testing.assert_close(y.cpu(), F.silu(grid("cpu").t()), check_stride=True)
        return [(call.key.op, call.fallback) for call in calls if call.key.backend == "chip" or call.fallback]

    give_kernels("mul.Tensor")
    assert ops() == [("aten.silu", True)]
    give_kernels("sigmoid")
    assert ops() == [("aten.sigmoid", False), ("aten.mul.Tensor", False)]


def test_a_backward_pass_with_no_options_decomposes_only_what_it_can():
    def run():
        with warnings.catch_warnings(record=True) as given:
            torch.autograd.grad(loss, x)
        return [str(each.message).split()[0] for each in given]

    give_kernels("mul.Tensor")
    x = grid("chip").requires_grad_()
    loss = F.softplus(x).sum()
    assert contextvars.Context().run(run) == ["aten.softplus_backward"]


def test_the_default_device_may_be_the_chip(alike):
    def run(device):
        with torch.device(device):
            return nn.Linear(3, 2)(torch.rand(4, 3) + 1).tanh()

    alike(run)


def test_a_composite_kernel_serves_inference_and_leaves_training_to_autograd():
    give_kernels("rms_norm")
    x = grid("chip").requires_grad_()
    with torch.no_grad(), phi.options(fallback="error"):
        y = F.rms_norm(x, [6])
    torch.testing.assert_close(F.rms_norm(x, [6]), y)
    assert torch.autograd.grad(F.rms_norm(x, [6]).sum(), x)[0].shape == (4, 6)


def test_the_backward_pass_has_the_callers_options_and_traces_on_any_thread():
    seen, threads, x = [], [], grid("chip").requires_grad_()
    x.register_hook(lambda gradient: threads.append(threading.current_thread()))

    def run():
        loss = x.sin().sum()
        with phi.options(fallback="allow"), phi.trace() as calls:
            loss.backward(retain_graph=True)
        seen.extend(call.key.op for call in calls)
        with phi.options(fallback="error"), pytest.raises(phi.KernelNotFoundError):
            loss.backward()
        seen.append("refused")

    if IS_SCAFFOLD:
        run()
    else:
        (thread := threading.Thread(target=run)).start()
        thread.join()
        assert threads[0] is not thread
    assert seen == ["aten.cos", "aten.mul.Tensor", "refused"]


def test_autograd_knows_of_every_write(alike):
    for write in (torch.Tensor.relu_, lambda x: x[0].copy_(x[1]), lambda x: torch._foreach_add_([x], [x + 1])):
        x = grid("chip")
        loss = (grid("chip").requires_grad_() * x).sum()
        write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_result_never_shares_an_arguments_memory():
    phi.register_kernel("aten.abs", backend="chip", dtypes="float32")(lambda ctx, self: self)
    give_kernels("relu_ neg_")
    x = grid("chip")
    x.abs().neg_()
    assert x.tolist() == grid("cpu").tolist()


def test_memory_is_freed_with_the_last_view():
    arrays = []
    phi.register_kernel("aten.neg", backend="chip", dtypes="float32")(
        lambda ctx, self: arrays.append(weakref.ref(out := ctx.zeros(self.shape, self.dtype))) or out
    )
    gc.disable()
    try:
        row = grid("chip").neg()[0]
        assert arrays[0]() is not None
        del row
        assert arrays[0]() is None
    finally:
        gc.enable()


def test_another_librarys_operator_runs_on_the_host():
    @torch.library.custom_op("outside::twice", mutates_args=(), device_types="cpu")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(2 * x.numpy())

    assert twice(torch.ones(2, device="chip")).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: grid("chip") + grid("cpu"), "same device, chip:0, but other is on cpu"),
        (lambda: torch.ones(1, device="chip:1"), "torch has only chip:0"),
        (lambda: grid("chip").to_sparse(), "holds only dense tensors"),
        (lambda: grid("chip").expand(2, 4, 6).tanh_(), "more than one element"),
        (lambda: grid("chip").copy_(torch.ones(5)), "must match the size"),
        (lambda: pt.use_device("chip"), "one extra device in a process, and that is already chip"),
    ],
)
def test_a_mistake_is_an_error_that_says_why(alike, run, message):
    with pytest.raises(Exception, match=message):
        run()


@pytest.mark.skipif(not IS_SCAFFOLD, reason="once is enough")
def test_a_selection_of_opinfo_samples():
    globs = ["add*", "index_*", "*_norm", "as_strided*", "nn.functional.conv2d", "linalg.svd", "sort", "where", "cat"]
    give_kernels(" ".join(name[5:] for name, each in schemas.overloads().items() if torch.Tag.core in each.tags))
    found = list(opinfo.verdicts(globs, "chip", 2))
    assert len(found) > 25
    assert [each for each in found if each[1] != opinfo.AGREES or not each[3]] == []


@pytest.mark.skipif(not IS_SCAFFOLD, reason="once is enough")
def test_small_hugging_face_models_generate_and_train():
    transformers = pytest.importorskip("transformers")
    from tools import real_models

    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 1}
    gpt, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), torch.tensor([[3, 7, 9, 4]])
    assert len(real_models.generation(gpt, tokens, "chip")) == 3
    first, second = real_models.language_training(gpt, tokens, "chip")
    assert first != second
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    assert len(real_models.image_training(transformers.ResNetForImageClassification(config), "chip")) == 2


def test_the_private_names_behind_a_device_still_work():
    assert internals.can_add_device()
    assert internals.extra_device_name() == "chip"
    storage = internals.storage_at(4096, torch.device("chip:0"), 8)
    internals.set_storage_size(storage, 16)
    assert (storage.data_ptr(), storage.nbytes(), storage.device.type) == (4096, 16, "chip")
    assert storage.new().device == storage.device
    assert internals.blank_device_tensor(torch.int8).device == torch.device("chip:0")
    assert np.array_equal(torch.UntypedStorage([1, 2], device="chip").cpu().tolist(), [1, 2])
