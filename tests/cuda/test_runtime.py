"""Devices, streams, memory and DLPack, and what is said when there is no GPU."""

import gc
import itertools
import subprocess
import sys
from importlib import metadata

import cuda_shim
import numpy as np
import pytest
from cuda_shim import builds, fake_cupy
from ops.support import K3, flat, line

import phikernels as phi
from phikernels import ops
from phikernels_cuda import runtime
from phikernels_cuda.place import GPU
from phikernels_cuda.runtime import compiler, probe, programs

needs_cupy = pytest.mark.skipif(
    not any(each.name.startswith("cupy") for each in metadata.distributions()), reason="CuPy is not installed"
)


def on_gpu(values, dtype="float32", place="gpu"):
    return phi.tensor(values, dtype=dtype, place=place)


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(place="gpu"):
    cuda_shim.forget_probes()
    with pytest.raises(phi.BackendUnavailableError, match="cannot be used") as caught:
        on_gpu([1], place=place)
    return str(caught.value)


def fail_with(message):
    def fail(*arguments):
        raise RuntimeError(message)

    return fail


def test_without_cupy_the_message_names_the_packages(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert "CuPy is not installed; run pip install 'cupy-cuda13x>=14.1'" in refusal()


def test_a_missing_driver_is_named(machine, monkeypatch):
    monkeypatch.setattr(probe, "DRIVER", "libabsent.so")
    assert "no NVIDIA driver" in refusal()


def test_a_driver_that_sees_no_device_gives_its_own_reason(machine, monkeypatch):
    monkeypatch.setattr(fake_cupy.module.cuda.runtime, "getDeviceCount", fail_with("cudaErrorNoDevice"))
    assert "cudaErrorNoDevice); check nvidia-smi" in refusal()


def test_a_missing_nvrtc_is_found_before_the_first_call(machine, monkeypatch):
    monkeypatch.setattr(fake_cupy.module.cuda.compiler, "compile_using_nvrtc", fail_with("no libnvrtc.so.12"))
    assert "NVRTC cannot compile (RuntimeError: no libnvrtc.so.12); run pip install" in refusal()


def test_an_old_or_absent_device_is_refused_and_the_others_work(machine):
    machine.capabilities[1] = (7, 0)
    assert "compute capability is 7.0" in refusal("gpu:1")
    assert "the last GPU is gpu:1" in refusal("cuda:2")
    assert flat(ops.relu(on_gpu([-1, 2]))) == [0, 2]
    assert GPU.device_names() == ["host shim, 2 GiB, sm_90", "host shim, 2 GiB, sm_70"]


def test_cpu_calls_and_a_probe_that_finds_no_driver_do_not_import_cupy():
    script = """
import array, sys, phikernels as phi
from phikernels_cuda import runtime
runtime.probe.DRIVER = "libabsent.so"
with phi.options(backends=["reference"]):
    phi.ops.relu(array.array("f", [1]))
print(len(phi.kernels(backend="cuda")) > 0, bool(runtime.problem()), "cupy" in sys.modules)
"""
    assert python(script).split() == ["True", "True", "False"]


@needs_cupy
def test_the_real_cupy_has_every_name_that_the_shim_offers():
    def paths(holder, prefix):
        for name, value in vars(holder).items():
            if not name.startswith("_") or name in ("__dlpack__", "__enter__"):
                yield f"{prefix}.{name}"
                if not callable(value) or isinstance(value, type):
                    yield from paths(value, f"{prefix}.{name}") if hasattr(value, "__dict__") else ()

    names = list(paths(fake_cupy.module, "cupy"))
    assert {"cupy.cuda.Stream.from_external", "cupy.cuda.compiler.compile_using_nvrtc"} <= set(names)
    python("\n".join(["import cupy", *names]))


def test_the_shim_leaves_nothing_behind():
    before = sys.modules.get("cupy"), runtime.problem()
    with cuda_shim.installed():
        assert flat(ops.relu(on_gpu([3]))) == [3]
    assert (sys.modules.get("cupy"), runtime.problem()) == before


@pytest.mark.parametrize("bytes_left", [None, 0, 100])
def test_a_kernel_is_compiled_once_and_once_more_if_its_file_is_damaged(machine, monkeypatch, tmp_path, bytes_left):
    source, compiled, build = next(programs.Program("elementwise", ["float32"]).sources()), [], builds.build_kernels
    monkeypatch.setattr(compiler, "_cache_folder", lambda: tmp_path / "new")
    monkeypatch.setattr(builds, "build_kernels", lambda source: compiled.append(source) or build(source))
    assert compiler.load(source)("relu")
    (file,) = (tmp_path / "new").iterdir()
    file.write_bytes(file.read_bytes()[:bytes_left])
    assert compiler.load(source)("relu") and compiler.load(source)("relu")
    assert len(compiled) == (1 if bytes_left is None else 2)


def training_step(place="gpu"):
    """A function that runs every family forward and backward, on inputs that stay on the device."""
    x, kernel = line(6, {0: 1, 1: 2, 4: 3}).to(place), on_gpu(K3, place=place)
    src, dst = (on_gpu(ends, "int64", place).freeze() for ends in ([0, 1, 2], [1, 1, 0]))
    sequences = phi.ragged(x.values, lengths=[2, 1])
    coarse, _ = ops.sparse_maxpool(line(6, {0: 1, 1: 2, 4: 3}), kernel_sizes=(1, 1, 3))
    calls = [
        ("sparse_conv3d", (x, kernel), {"subm": True}),
        ("sparse_conv3d", (x, kernel), {"strides": (1, 1, 2)}),
        ("sparse_maxpool", (x,), {"kernel_sizes": (1, 1, 2)}),
        ("sparse_conv3d_inverse", (coarse.to(place), kernel, x), {"strides": (1, 1, 3)}),
        ("graph_send_recv", (x.values, src, dst), {"pool_type": "MEAN"}),
        ("graph_send_ue_recv", (x.values, x.values, src, dst), {"pool_type": "MAX"}),
        ("segment_softmax", (x.values, dst), {"num_segments": 2}),
        ("sequence_pool", (sequences,), {}),
        ("sequence_pool", (sequences,), {"pooltype": "MAX"}),
        ("mode", (x.values,), {"axis": 0}),
        ("add", (x, x), {}),
        ("relu", (x,), {}),
    ]

    def step():
        gradients = []
        for op, tensors, attrs in calls:
            outputs, pullback = phi.vjp(op, *tensors, **attrs)
            gradients.append(pullback((outputs[0] if isinstance(outputs, tuple) else outputs).values)[0])
        return gradients

    return step


def test_a_warm_call_does_not_wait_for_the_device_or_build_a_plan(machine):
    step = training_step()
    step()
    machine.log.clear()
    step()
    assert {entry[0] for entry in machine.log} == {"launch"}
    assert not [name for _, name, *_ in machine.log if name.startswith(("find_offsets", "count_pairs", "fill"))]


def test_returned_indices_are_still_checked_against_another_input(cupy):
    _, indices = ops.mode(on_gpu([[5, 5, 1, 2], [1, 2, 5, 5]]))
    with pytest.raises(phi.OutOfRangeError, match=r"indices\[1\] is 3"):
        ops.mode_grad(on_gpu(np.zeros((2, 3))), indices, on_gpu([1, 1]))
    _, early = ops.mode(on_gpu([[5, 5, 1, 2]]))
    assert flat(ops.mode_grad(on_gpu([[0, 0]]), early, on_gpu([7]))) == [0, 7]


def test_sites_on_the_device_reach_the_host_only_to_name_a_fault(cupy, monkeypatch):
    downloads, download = [], GPU.download
    monkeypatch.setattr(GPU, "download", lambda array: downloads.append(array) or download(array))

    def on_a_line(*columns):
        sites = on_gpu([[0] * len(columns)] * 3 + [columns], "int32")
        return phi.sparse_coo(sites, on_gpu([[1]] * len(columns)), (1, 1, 1, 4, 1))

    assert on_a_line(3, 0, 2).meta.nnz == 3
    assert not downloads
    with pytest.raises(phi.InvalidArgumentError, match="rows 0 and 2"):
        on_a_line(3, 0, 3)
    with pytest.raises(phi.OutOfRangeError, match="row 1"):
        on_a_line(3, 4)


def test_calls_run_on_the_device_of_their_inputs_and_the_stream_that_was_lent(machine):
    step = training_step("cuda:1")
    with GPU.using_stream(1, 77):
        assert {str(gradient.place) for gradient in step()} == {"gpu:1"}
    assert {entry[2:] for entry in machine.log if entry[0] == "launch"} == {(1, 77)}
    assert (runtime.current_device(), GPU.stream(1).ptr) == (0, 0)


def test_a_plan_is_awaited_by_another_stream_and_outlives_its_work(machine):
    x, edges = on_gpu([1, 2]), on_gpu([1, 0], "int32").freeze()
    with GPU.using_stream(0, 11):
        ops.graph_send_recv(x, edges, edges)
    machine.log.clear()
    with GPU.using_stream(0, 22):
        ops.graph_send_recv(x, edges, edges)
    assert machine.log[0] == ("stream waits", 22, 11)
    del edges
    assert machine.log[-1] == ("device wait",)


def test_results_are_the_same_on_another_stream(cupy):
    step = training_step()
    expected = list(map(flat, step()))
    with cupy.cuda.Stream(non_blocking=True):
        assert list(map(flat, step())) == expected


def test_plans_die_with_their_sites_without_the_cycle_collector(machine):
    gc.collect()
    gc.disable()
    try:
        before = len(fake_cupy.addressed)
        ops.sparse_conv3d(ops.sparse_maxpool(line(8, {0: 1}).to("gpu"), kernel_sizes=(1, 1, 2))[0], K3, subm=True)
        assert len(fake_cupy.addressed) == before
    finally:
        gc.enable()


def test_memory_may_run_out_at_any_allocation_and_the_next_call_works(machine):
    for successes in itertools.count():
        x = line(4, {0: 1, 1: 2}).to("gpu")
        machine.allocations_left = successes
        try:
            phi.vjp("sparse_conv3d", x, K3)[1](np.ones((2, 1), np.float32))
            break
        except MemoryError:
            assert flat(ops.sparse_conv3d(x, K3)[0]) == [21, 2]
    assert successes > 20


def test_an_output_larger_than_the_device_and_a_bad_index_are_ordinary_errors(cupy):
    x = on_gpu(np.ones((1, 2**16)), "float64")
    with pytest.raises(MemoryError):
        ops.graph_send_recv(x, [0], [0], out_size=2**20)
    with pytest.raises(phi.OutOfRangeError, match=r"dst_index\[1\] is -1"):
        ops.graph_send_recv(x, [0, 0], on_gpu([0, -1], "int32"))
    assert set(flat(ops.graph_send_recv(x, [0, 0], [0, 0])[0])) == {2}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_arrays_come_and_go_by_dlpack_with_no_copy_unless_one_is_asked_for(cupy, dtype):
    class Foreign:
        def __init__(self, tensor, **request):
            self.__dlpack__ = lambda **asked: tensor.__dlpack__(**asked | request)
            self.__dlpack_device__ = tensor.__dlpack_device__

    x = on_gpu([1, 2], dtype)
    shared, copied = phi.tensor(Foreign(x)), phi.tensor(Foreign(x, copy=True))
    assert phi.tensor(x.data).data is x.data
    assert (shared.place, shared.dtype, flat(shared), flat(copied)) == ("gpu:0", dtype, [1, 2], [1, 2])
    assert runtime.address(shared.data) == runtime.address(x.data) != runtime.address(copied.data)


def test_torch_tensors_train_on_a_side_stream():
    if runtime.problem():
        pytest.skip("needs a real GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    bridge = pytest.importorskip("phikernels.torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1000, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        edges = torch.arange(1000, device="cuda")
        out, _ = bridge.graph_send_recv(2 * x, edges, edges // 10, out_size=100)
        out.sum().backward()
        assert (out == 20).all() and (x.grad == 2).all()
