"""NVRTC compiles every variant of every kernel file. That needs no GPU."""

import importlib
import pkgutil
import re
from importlib import resources

import pytest

import phikernels_cuda
from phikernels_cuda.programs import Program
from phikernels_cuda.runtime import COMPILE_OPTIONS

MODULES = [importlib.import_module(f"phikernels_cuda.{m.name}") for m in pkgutil.iter_modules(phikernels_cuda.__path__)]
PROGRAMS = {value.name: value for module in MODULES for value in vars(module).values() if isinstance(value, Program)}


def compile_for(architecture, source, optimised):
    """The PTX, and the log, which has the assembler's figures for each kernel."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    # CuPy adds the architecture and the execution space in the same way.
    options = [*COMPILE_OPTIONS, f"-arch={architecture}", "--device-as-default-execution-space", "--ptxas-options=-v"]
    if not optimised and nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--Ofast-compile=max")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])

    def read(size_of, fill):
        text = b" " * size_of(program)[1]
        fill(program, text)
        return text.decode()

    log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx, log


def test_every_kernel_file_is_a_program():
    files = {file.name for file in resources.files(phikernels_cuda).iterdir() if file.name.endswith(".cu")}
    assert files == {f"{name}.cu" for name in PROGRAMS}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_compiles_cleanly_and_has_no_floating_point_atomics(name, architecture):
    # Optimising takes most of the time, and the only code that depends on the architecture is convolution on sm_75.
    optimised = architecture == "sm_80" or (architecture == "sm_75" and name.startswith("conv"))
    for source in PROGRAMS[name].sources():
        ptx, log = compile_for(architecture, source, optimised)
        assert "warning" not in log
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx)
        if optimised:
            # An array that fell out of the registers would show as a large stack frame.
            assert max(map(int, re.findall(r"(\d+) bytes stack frame", log)), default=0) <= 64, log
        dtype = re.match(r"#define ELEMENT (\w+)", source)[1]
        has_tensor_cores = dtype == "float16" or (dtype == "bfloat16" and architecture != "sm_75")
        assert ("mma.sync" in ptx) == (name.startswith("conv") and has_tensor_cores)
