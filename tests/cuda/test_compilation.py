"""NVRTC compiles every version of every kernel file. That needs no GPU."""

import importlib
import json
import pkgutil
import re
from importlib import metadata
from pathlib import Path

import pytest
from cuda_shim import cache

import phikernels_cuda
from phikernels_cuda.runtime.compiler import COMPILE_OPTIONS
from phikernels_cuda.runtime.programs import Program

PACKAGE = Path(phikernels_cuda.__file__).parent
MODULES = [importlib.import_module(each.name) for each in pkgutil.walk_packages([str(PACKAGE)], "phikernels_cuda.")]
PROGRAMS = {value.name: value for module in MODULES for value in vars(module).values() if isinstance(value, Program)}
NVRTC_PACKAGES = sorted({(each.name, each.version) for each in metadata.distributions() if "nvrtc" in each.name})


def run_nvrtc(nvrtc, source, options):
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
    return " ".join(sorted(set(re.findall(r"\b[a-z][\w:]*(?:\.[\w:]+)+", ptx)))), log


def compile_for(architecture, source):
    """Return the distinct PTX instructions, and the log, which has the assembler's figures for each kernel."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    # CuPy adds the architecture and the execution space in the same way.
    options = [*COMPILE_OPTIONS, f"-arch={architecture}", "--device-as-default-execution-space", "--ptxas-options=-v"]
    inputs = (nvrtc.nvrtcVersion()[1:], NVRTC_PACKAGES, options, source)
    path = cache.made_once(inputs, ".json", lambda new: new.write_text(json.dumps(run_nvrtc(nvrtc, source, options))))
    return json.loads(path.read_text())


def test_every_kernel_file_is_a_program():
    assert {file.relative_to(PACKAGE).with_suffix("").as_posix() for file in PACKAGE.rglob("*.cu")} == set(PROGRAMS)


def uses_tensor_cores(name, source, capability):
    dtype = re.match(r"#define ELEMENT (\w+)", source)[1]
    is_fit = dtype == "float16" or (dtype == "bfloat16" and capability >= 80) or "#define TF32 1" in source
    return is_fit and name.endswith(("/warp_product", "/warp_gradient", "/blocks"))


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, each) for name, program in PROGRAMS.items() for each in (75, 80, 90) if each >= program.least_capability],
    ids=lambda value: value if isinstance(value, str) else f"sm_{value}",
)
def test_compiles_cleanly_and_has_no_floating_point_atomics(name, capability):
    for source in PROGRAMS[name].sources():
        instructions, log = compile_for(f"sm_{capability}", source)
        assert "warning" not in log
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", instructions)
        # An array that fell out of the registers would show as a large stack frame.
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= 64, log
        assert ("mma.sync" in instructions) == uses_tensor_cores(name, source, capability)
