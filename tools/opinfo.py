"""Runs torch's OpInfo samples on a freshly scaffolded device, in float32, forward and backward, against the CPU.

    python tools/opinfo.py [--kernels none|core|all] [--samples N] [GLOB...]

With `--kernels none` everything runs on the host fallback. With `all`, every op has a kernel (torch's own, behind a
copy to the host), which tests how calls reach kernels and come back. With `core`, only torch's core set has, which
tests the decompositions. The exit status is 1 if any op gives a wrong result with no error.
"""

import argparse
import collections
import fnmatch
import importlib
import itertools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import phikernels as phi
import phikernels.torch as pt
from phikernels.registry.discovery import find_op
from phikernels.torch import internals
from phikernels.torch.aten import operands, schemas

AGREES, FAILS, WRONG = "agree", "fail with an error", "are wrong"
# Their results are uninitialised memory, so only shapes and dtypes are compared.
UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")


def scaffolded(name: str) -> None:
    """Write the plugin of `new-backend --device`, and register its place, backend and kernels."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "phikernels", "new-backend", name, "--device", "--dir", folder]
        subprocess.run(command, check=True, capture_output=True)
        sys.path.insert(0, folder)
        plugin = importlib.import_module(f"phikernels_{name}")
        phi.register_place(*plugin.phikernels_places())
        phi.register_backend(*plugin.phikernels_backends())
        plugin.phikernels_load_kernels(name)
        sys.path.remove(folder)


def mirror(name: str, backend: str) -> None:
    """Give a backend a kernel for an op, which runs `reference` on copies and returns contiguous results."""
    op = find_op(name)

    def moved(value: Any, place: str) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(moved(each, place) for each in value)
        return None if value is None else phi.tensor(value).to(place)

    def kernel(ctx: phi.Context, /, *tensors: Any, **attrs: Any) -> Any:
        copies = moved(tensors, "cpu")
        with phi.options(backends=["reference"], verify=False):
            results = phi.dispatch(name, *copies, **attrs)
        for at in map(op.inputs.index, op.mutates):
            for target, values in zip(leaves(tensors[at]), leaves(copies[at]), strict=True):
                if target is not None:
                    target.data.memory[...] = values.data
        outputs = zip(op.outputs, results if isinstance(results, tuple) else [results], strict=True)
        given = dict(zip(op.inputs, tensors, strict=True))
        found = tuple(given[name] if name in op.mutates else moved(each, ctx.place) for name, each in outputs)
        return found if len(found) > 1 else found[0]

    phi.register_kernel(name, backend=backend, dtypes=map(str, operands.DTYPES))(kernel)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: mapped(change, each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(change, each) for each in value)
    return change(value)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in leaves(each)]
    return [value]


def copied_to(device: str, sample: Any, keep: list[Any]) -> Any:
    """Copy a sample's arguments with their whole storages, so that strides, offsets and aliases stay as they are."""
    storages: dict[int, torch.Tensor] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor) or any(value is each for each in keep):
            return value
        if value.layout is not torch.strided:
            return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True)
        tensor = torch.empty(0, dtype=value.dtype, device=device)
        tensor.set_(storages[storage.data_ptr()].untyped_storage(), value.storage_offset(), value.shape, value.stride())
        return internals.with_lazy_flags(tensor, value).requires_grad_(value.requires_grad)

    return mapped(copy, (sample.input, sample.args, sample.kwargs))


def outcome(info: Any, sample: Any, device: str) -> list[Any]:
    """Return a sample's results, its arguments afterwards, and their gradients."""
    # As on a GPU, the indices of this one must be on the host.
    first, args, kwargs = copied_to(device, sample, list(sample.args) if info.name == "tensor_split" else [])
    torch.manual_seed(0)
    returned = info(first, *args, **kwargs)
    given = [each for each in leaves((first, args, kwargs)) if isinstance(each, torch.Tensor)]
    wanted = [each for each in given if each.requires_grad]
    outputs = [each for each in leaves(sample.output_process_fn_grad(returned)) if getattr(each, "requires_grad", 0)]
    weights = [torch.randn(each.shape, dtype=each.dtype).to(each.device) for each in outputs]
    gradients = torch.autograd.grad(outputs, wanted, weights, allow_unused=True) if outputs and wanted else ()
    found = (*leaves(returned), *given, *gradients)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in found]


def verdict(info: Any, device: str, most: int | None) -> tuple[str, str, int]:
    """Return how an op fares, the reason, and the number of samples that were compared."""
    has_gradient = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    status, reason, count = AGREES, "", 0
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=has_gradient))
    for sample in samples[:: -(-len(samples) // most) if most and samples else 1]:
        try:
            expected = outcome(info, sample, "cpu")
        except Exception:
            continue
        count += 1
        try:
            found = outcome(info, sample, device)
        except Exception as error:
            status, reason = FAILS, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            continue
        if info.name in UNINITIALISED:
            found, expected = ([torch.zeros_like(each) for each in both] for both in (found, expected))
        try:
            torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
        except (AssertionError, TypeError) as error:
            return WRONG, " ".join(str(error).split())[:300], count
    return status, reason, count


def verdicts(globs: list[str], device: str, most: int | None) -> Iterator[tuple[str, str, str, int]]:
    for info in internals.op_infos():
        is_wanted = any(fnmatch.fnmatchcase(info.full_name, each) for each in globs)
        if is_wanted and info.supports_dtype(torch.float32, "cpu"):
            yield info.full_name, *verdict(info, device, most)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("globs", metavar="GLOB", nargs="*", default=["*"], help="only the OpInfos that match")
    parser.add_argument("--kernels", choices=("none", "core", "all"), default="none")
    parser.add_argument("--samples", type=int, metavar="N", help="at most this many samples of each op")
    arguments = parser.parse_args()
    scaffolded("chip")
    for operator in map(schemas.operator_for, schemas.overloads().values()):
        is_wanted = {"none": False, "core": "core" in operator.tags, "all": not operator.functional}[arguments.kernels]
        if is_wanted and not (operator.is_composite or operator.is_structural):
            mirror(operator.name, "chip")
    pt.use_device("chip")
    warnings.simplefilter("ignore")
    ops: collections.Counter[str] = collections.Counter()
    samples = 0
    with phi.trace() as calls:
        for name, status, reason, count in verdicts(arguments.globs, "chip", arguments.samples):
            ops[status] += bool(count)
            samples += count
            if status != AGREES:
                print(f"{'WRONG ' * (status == WRONG)}{name}: {reason}", flush=True)
    fallbacks = sum(call.fallback for call in calls)
    print(f"{len(calls) - fallbacks:,} calls ran by kernels, and {fallbacks:,} on the host")
    counts = (f"{ops[each]} {each}" for each in (AGREES, FAILS, WRONG))
    print(", ".join(itertools.chain([f"torch {torch.__version__}: {ops.total()} ops, {samples:,} samples"], counts)))
    return int(bool(ops[WRONG]))


if __name__ == "__main__":
    sys.exit(main())
