"""Devices, streams, memory and DLPack, and what is said when there is no GPU."""

import subprocess
import sys
from importlib import metadata

import cuda_shim
import numpy as np
import pytest
from cuda_shim import builds, fake_cupy
from cuda_shim.support import on_gpu, training_step
from ops.support import flat

import phikernels as phi
from phikernels import ops
from phikernels_cuda import runtime
from phikernels_cuda.place import GPU
from phikernels_cuda.runtime import compiler, probe, programs

needs_cupy = pytest.mark.skipif(
    not any(each.name.startswith("cupy") for each in metadata.distributions()), reason="CuPy is not installed"
)


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Foreign:
    def __init__(self, tensor, **request):
        self.__dlpack__ = lambda **asked: tensor.__dlpack__(**asked | request)
        self.__dlpack_device__ = tensor.__dlpack_device__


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
    with pytest.raises(phi.BackendUnavailableError, match="the last GPU is gpu:1"):
        GPU.activate(2)
    assert flat(ops.relu(on_gpu([-1, 2]))) == [0, 2]
    assert GPU.device_names() == ["host shim, 2 GiB, sm_90", "host shim, 2 GiB, sm_70"]


def test_an_old_first_gpu_is_left_alone_and_does_not_disable_the_others(machine):
    machine.capabilities[0] = (6, 1)
    assert runtime.problem() is None and not machine.contexts
    assert flat(ops.relu(on_gpu([-1, 2], place="gpu:1"))) == [0, 2]
    assert 0 not in machine.contexts


def test_a_call_on_the_second_gpu_opens_no_context_on_the_first_and_leaves_it_current(machine):
    training_step("gpu:1")()
    assert (machine.contexts, runtime.current_device()) == ({1}, 0)


def test_an_in_place_op_sees_that_views_which_were_imported_separately_overlap(cupy):
    x = on_gpu(np.ones(4096))
    ops.add_(*(cupy.from_dlpack(Foreign(phi.tensor(view))) for view in (x.data[1:], x.data[:-1])))
    assert flat(x) == [1] + [2] * 4095
    assert not GPU.shares_memory(x.data[:5], x.data[:4:-1]) and GPU.shares_memory(x.data[:6], x.data[:4:-1])


def test_a_reversed_view_is_exported_as_a_copy(cupy):
    backwards = phi.tensor(on_gpu([1, 2, 3]).data[::-1])
    exported = phi.tensor(Foreign(backwards))
    assert (flat(exported), exported.data.strides) == ([3, 2, 1], (4,))
    with pytest.raises(BufferError, match="only as a copy"):
        backwards.__dlpack__(copy=False)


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
            # cuBLAS is optional, and CuPy's module for it cannot be imported without it.
            if (not name.startswith("_") and name != "cublas") or name in ("__dlpack__", "__enter__"):
                yield f"{prefix}.{name}"
                if not callable(value) or isinstance(value, type):
                    yield from paths(value, f"{prefix}.{name}") if hasattr(value, "__dict__") else ()

    names = list(paths(fake_cupy.module, "cupy"))
    assert {"cupy.cuda.Stream.from_external", "cupy.cuda.compiler.compile_using_nvrtc"} <= set(names)
    python("\n".join(["import cupy", *names]))


@needs_cupy
def test_the_real_cupy_wraps_lent_memory_and_a_lent_stream():
    """This much needs no GPU."""
    script = """
import cupy, numpy as np
from phikernels_cuda.place import GPU
from phikernels_cuda.runtime import scopes
array = GPU.wrap(1, 4096, (3, 2), (1, 6), np.dtype("bfloat16"), "owner")
tail = GPU.wrap(1, 4112, (2,), None, np.dtype("float32"), "another")
print(*GPU.unwrap(array[1:]), *array.strides, GPU.device_of(array), scopes.stream_at(7).ptr)
print(GPU.shares_memory(array, tail), GPU.shares_memory(array[:2], tail), cupy.may_share_memory(array, tail))
"""
    assert python(script).split() == ["4098", "owner", "2", "12", "1", "7", "True", "False", "False"]


def test_the_shim_leaves_nothing_behind():
    before = sys.modules.get("cupy"), runtime.problem()
    with cuda_shim.installed():
        assert flat(ops.relu(on_gpu([3]))) == [3]
    assert (sys.modules.get("cupy"), runtime.problem()) == before


@pytest.mark.parametrize("bytes_left", [None, 0, 100])
def test_a_kernel_is_compiled_once_and_once_more_if_its_file_is_damaged(machine, monkeypatch, tmp_path, bytes_left):
    source, compiled, build = next(programs.Program("elementwise", ["float32"]).sources()), [], builds.build_kernels
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "new"))
    monkeypatch.setattr(builds, "build_kernels", lambda source: compiled.append(source) or build(source))
    assert compiler.load(source)("relu")
    (file,) = (tmp_path / "new" / "phikernels").iterdir()
    file.write_bytes(file.read_bytes()[:bytes_left])
    assert compiler.load(source)("relu") and compiler.load(source)("relu")
    assert len(compiled) == (1 if bytes_left is None else 2)


def test_a_warm_call_does_not_wait_for_the_device_or_sort_an_index(machine):
    step = training_step()
    step()
    machine.log.clear()
    step()
    assert {entry[0] for entry in machine.log} == {"launch"}
    assert not [name for _, name, *_ in machine.log if name.startswith(("find_offsets", "count_pairs", "mark_taps"))]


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_arrays_come_and_go_by_dlpack_with_no_copy_unless_one_is_asked_for(cupy, dtype):
    x = on_gpu([1, 2], dtype)
    shared, copied = phi.tensor(Foreign(x)), phi.tensor(Foreign(x, copy=True))
    assert phi.tensor(x.data).data is x.data
    assert (shared.place, shared.dtype, flat(shared), flat(copied)) == ("gpu:0", dtype, [1, 2], [1, 2])
    assert runtime.address(shared.data) == runtime.address(x.data) != runtime.address(copied.data)
