"""Why some parts of spconv are left out on purpose."""

QUANTISATION = "int8 quantisation and the export to TensorRT are left out on purpose"
INTERNALS = "spconv's C++ and CUDA internals are left out on purpose"
IMPLICIT_GEMM = f"{INTERNALS}; use the functions for ConvAlgo.Native, get_indice_pairs and indice_conv"
BOXES = "the operations on boxes are left out on purpose"
TOOLS = "spconv's own tests and benchmarks are left out on purpose"

MODULES = {
    "spconv.pytorch.quantization": QUANTISATION,
    "spconv.pytorch.interpreter": QUANTISATION,
    "spconv.benchmark": TOOLS,
    "spconv.test_utils": TOOLS,
    **{
        f"spconv.{name}": INTERNALS
        for name in ("algo", "algocore", "build", "core_cc", "csrc", "gencode", "pytorch.cppcore")
    },
}
