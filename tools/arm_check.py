"""Checks the cpu backend on an ARM processor: its results against `reference`, and its vector loops for NEON.

    python tools/arm_check.py [DTYPE...]

`arm_check.sh` runs this under an emulator, where compiling is slow. So a sample is passed over if it needs yet another
variant of a loop that has been tried.
"""

import contextlib
import platform
import re
import sys
from typing import Any
from unittest import mock

import phikernels as phi
from phikernels.cli.compile import sample_calls, tasks_for
from phikernels_cpu.simd import compiler
from phikernels_cpu.simd.kinds import Strip

ARITHMETIC = r"^\s+f(?:add|sub|mul|div|mla|madd|cm\w+)\s+"
# These loops have no arithmetic to count.
ONLY_COPY = {"fill_panels"}


class EnoughVariantsError(Exception):
    pass


def check_results(dtype: str) -> bool:
    """Run each kernel's first sample, and every other that needs no second variant of a loop."""
    compiled_for, is_sound = compiler.Loop.compiled_for, True

    def sparing(loop: compiler.Loop, signature: tuple[Any, ...]) -> Any:
        if passed and (loop, signature) not in compiler.variants and loop in dict(list(compiler.variants)):
            raise EnoughVariantsError
        return compiled_for(loop, signature)

    with mock.patch.object(compiler.Loop, "compiled_for", sparing):
        for task in sorted(tasks_for(["cpu"], {dtype}), key=str):
            passed = 0
            for call in sample_calls(task):
                with contextlib.suppress(EnoughVariantsError), phi.options(backends=["cpu"], verify=True):
                    phi.dispatch(task.op, *call.tensors, **call.attrs)
                    passed += 1
            print(f"{task.op}, {dtype}: {passed} calls agree with reference", flush=True)
            is_sound &= passed > 0
    return is_sound


def repeated_lines(assembly: str) -> str:
    """Keep the lines between a label and a later branch back to it, which are the bodies of loops."""
    lines, labels, kept = assembly.splitlines(), {}, set[int]()
    for number, line in enumerate(lines):
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = number
        elif (branch := re.search(r"\s(\.LBB\w+)$", line)) and branch[1] in labels:
            kept.update(range(labels[branch[1]], number))
    return "\n".join(lines[number] for number in sorted(kept))


def count_arithmetic(assembly: str) -> tuple[int, int]:
    """Count the floating-point instructions in loops that work on whole NEON registers, and those on single values."""
    body = repeated_lines(assembly)
    vector, scalar = (
        len(re.findall(ARITHMETIC + kind, body, re.MULTILINE)) for kind in (r"v\d+\.(?:4s|2d)", r"[sd]\d")
    )
    return vector, scalar


def check_vectors() -> bool:
    """Look at each loop that takes a strip, as it is compiled for rows of whole vectors."""
    is_sound = True
    for loop, signature in dict(list(compiler.variants)).items():
        if any(isinstance(kind, Strip) for kind in signature):
            vector, scalar = count_arithmetic(compiler.assembly(loop, tuple(map(_unmasked, signature))))
            # A dot product ends by adding up one vector's lanes, so a few scalar instructions are right.
            is_neon = scalar == 0 if loop.function.__name__ in ONLY_COPY else vector > scalar
            print(
                f"{loop.function.__name__}: {vector} NEON, {scalar} scalar{'' if is_neon else '  FAILED'}", flush=True
            )
            is_sound &= is_neon
    return is_sound


def _unmasked(kind: Any) -> Any:
    return Strip(kind.dtype, kind.lanes, kind.rows, False, kind.purpose) if isinstance(kind, Strip) else kind


if __name__ == "__main__":
    if platform.machine().lower() not in ("aarch64", "arm64"):
        sys.exit("this is not an ARM processor; tools/arm_check.sh emulates one")
    sys.exit(not all([*map(check_results, sys.argv[1:] or ["float32"]), check_vectors()]))
