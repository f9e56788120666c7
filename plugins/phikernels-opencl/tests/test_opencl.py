import importlib.util
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import phikernels as phi
from phikernels import testing
from phikernels.core.caches import bytes_of

if "opencl" not in metadata.entry_points(group="phikernels").names:
    pytest.skip("phikernels-opencl is not installed", allow_module_level=True)

from phikernels_opencl.devices import OpenCL

PLACE = "opencl:0"
SRC, DST = [0, 1, 2], [1, 1, 0]
CHECKS = testing.checks("opencl")


def features(dtype="float32"):
    return phi.tensor([1, 2, 4], dtype=dtype, place=PLACE)


@pytest.mark.parametrize("check", [each for each in CHECKS if "." not in each.key.op], ids=str)
def test_kernel_conforms(check, tmp_path):
    result = check.run(tmp_path, effort=0.03)
    assert (result.status, result.declined) == ("passed", 0), result.reason


@pytest.mark.parametrize("check", [each for each in CHECKS if "." in each.key.op], ids=str)
def test_aten_kernel_conforms(check, tmp_path):
    result = check.run(tmp_path, effort=0)
    assert result.status == "passed", result.reason


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "bool", "uint8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_values_survive_a_trip_to_the_device(dtype, shape):
    values = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    np.testing.assert_array_equal(phi.tensor(values, place=PLACE).numpy(), values, strict=True)


def test_a_call_and_its_pullback_stay_on_the_device():
    with phi.trace() as calls:
        (out, _), pullback = phi.vjp("graph_send_recv", features(), SRC, DST, pool_type="MEAN")
        x_grad, _, _ = pullback(features())
    assert [call.key.backend for call in calls] == ["opencl", "opencl"]
    assert (out.place, out.numpy().tolist()) == (PLACE, [4, 1.5, 0])
    assert (x_grad.place, x_grad.numpy().tolist()) == (PLACE, [1, 1, 1])


def test_another_op_falls_back_to_the_host_and_returns():
    with pytest.warns(phi.FallbackWarning, match="mode"):
        values, _ = phi.ops.mode(features())
    assert (values.place, values.numpy()) == (PLACE, 1)
    with phi.options(fallback="error"), pytest.raises(phi.KernelNotFoundError):
        phi.ops.mode(features())


def test_a_host_call_comes_here_only_if_asked():
    x = np.ones(3, np.float32)
    assert phi.explain("graph_send_recv", x, SRC, DST).kernel.key.backend != "opencl"
    with phi.options(backends=["opencl"]), phi.trace() as calls:
        out, _ = phi.ops.graph_send_recv(x, SRC, DST)
    assert (calls[0].key.backend, out.place, out.numpy().tolist()) == ("opencl", "cpu", [1, 2, 0])


@pytest.mark.parametrize("view", [lambda a: a[1:], lambda a: a[:, ::2], lambda a: a[::-1], lambda a: a.T])
def test_a_view_gives_what_its_copy_gives(view):
    host = np.arange(16, dtype=np.float32).reshape(4, 4)
    out, _ = phi.ops.graph_send_recv(view(phi.tensor(host, place=PLACE).data), [0, 1, 2], [0, 1, 2], out_size=3)
    assert out.numpy().tolist() == view(host)[:3].tolist()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[1:], lambda a: a[::-1, ::2], lambda a: a.T, lambda a: a[:0]])
def test_an_in_place_op_writes_its_result_back_and_nothing_else(view, dtype):
    expected = np.arange(16).reshape(4, 4).astype(dtype)
    whole = phi.tensor(expected, place=PLACE)
    with phi.options(fallback="allow"):
        phi.dispatch("phi.add_", view(whole.data), phi.tensor(view(expected).copy(), place=PLACE))
    view(expected)[...] *= 2
    np.testing.assert_array_equal(whole.numpy(), expected)


def test_views_share_memory_only_where_they_overlap():
    array, shares = features().data, OpenCL().shares_memory
    assert shares(array[:2], array[1:])
    assert not shares(array[::2], array[1:2])
    assert not shares(array, features().data)


def test_what_is_kept_on_a_frozen_index_is_bounded():
    index = phi.tensor(np.zeros(1000, np.int64)).freeze()
    for size in range(1, 100):
        phi.ops.graph_send_recv(features(), index, index, out_size=1000 + size)
    assert bytes_of(index) < 40 * index.data.nbytes


def test_long_sums_keep_their_precision():
    count = 1_000_000
    tenths, zeros = phi.tensor(np.full(count, 0.1, np.float32), place=PLACE), np.zeros(count, np.int32)
    gathered, _ = phi.ops.graph_send_recv(tenths, zeros, zeros, out_size=1)
    pooled, _ = phi.ops.sequence_pool(phi.ragged(tenths, offsets=[0, count]), pooltype="SUM")
    _, pullback = phi.vjp("graph_send_recv", features(), zeros, np.arange(count), pool_type="MAX", out_size=count)
    assert [each.numpy()[0] for each in (gathered, pooled, pullback(tenths)[0])] == pytest.approx([100_000] * 3)


def test_an_index_out_of_range_on_the_device_is_refused():
    with pytest.raises(phi.OutOfRangeError, match="src_index"):
        phi.ops.graph_send_recv(features(), phi.tensor([0, 3, 1], place=PLACE), DST)


def test_an_array_of_another_context_is_refused():
    import pyopencl.array

    queue = pyopencl.CommandQueue(pyopencl.Context([features().data.queue.device]))
    with pytest.raises(phi.InvalidArgumentError, match="queue"):
        phi.tensor(pyopencl.array.to_device(queue, np.ones(3)))


def test_a_missing_device_is_named():
    with pytest.raises(phi.BackendUnavailableError, match="opencl:99"):
        phi.tensor([1.0], place="opencl:99")


def test_threads_do_not_mix_their_arguments():
    def total(value):
        return phi.ops.graph_send_recv(phi.tensor([value], place=PLACE), [0, 0], [0, 0])[0].numpy()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(100))) == list(range(0, 200, 2))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_listing_kernels_and_host_calls_do_not_import_pyopencl():
    host_work = "import sys, phikernels as phi; phi.ops.relu([1.0]); count = len(phi.kernels('[gs]*', 'opencl'))"
    assert python(f"{host_work}; print(count, {{'pyopencl', 'torch'}} & sys.modules.keys())") == "12 set()\n"


GPT2 = """
import torch, transformers, phikernels.torch as pt
from tools.real_models import forward_without_fallback
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2))
print(forward_without_fallback(model, torch.tensor([[3, 7, 9]]), pt.use_device("opencl").type)["aten.addmm"])
"""


def test_gpt2_runs_with_no_fallback(monkeypatch):
    if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        pytest.skip("torch or transformers is not installed")
    monkeypatch.chdir(Path(__file__).parents[3])
    assert python(GPT2) == "4\n"


def test_a_cpu_model_borrows_the_kernels():
    torch, pt = map(pytest.importorskip, ["torch", "phikernels.torch"])
    x = torch.arange(6.0).reshape(2, 3).t()
    with pt.enable("opencl"), phi.trace() as calls:
        found = x.tanh()
    torch.testing.assert_close(found, x.tanh(), check_stride=True)
    assert [call.key.backend for call in calls] == ["opencl"]


def test_without_pyopencl_the_backend_is_unavailable_with_its_cause():
    code = "import sys; sys.modules['pyopencl'] = None; from phikernels.cli import main; main(['backends', '--json'])"
    assert "import of pyopencl halted" in python(code)
