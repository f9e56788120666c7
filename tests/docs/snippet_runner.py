"""Runs the Python blocks of one Markdown page in order, and exits with SKIPPED if some could not run here."""

import importlib.util
import re
import sys
import types
from pathlib import Path

from markdown_it import MarkdownIt

SKIPPED = 77
GPU_WORDS = re.compile("gpu|cuda|cupy|nvidia", re.IGNORECASE)


def python_blocks(page):
    """Each block, padded so that a traceback gives its line on the page."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [
        "\n" * (each.map[0] + 1) + each.content for each in tokens if each.type == "fence" and each.info == "python"
    ]


def has_gpu():
    from phikernels.cli.catalogue import backend_names, why_unavailable

    return "cuda" in backend_names() and not why_unavailable("cuda")


def what_is_missing(block, error):
    if isinstance(error, ImportError) and "torch" in block and importlib.util.find_spec("torch") is None:
        return "torch"
    if isinstance(error, ModuleNotFoundError) and error.name in ("onnxruntime", "onnxscript"):
        return error.name
    # What phikernels, CuPy and torch raise for want of a device.
    is_refusal = isinstance(error, ImportError | RuntimeError | AssertionError) and GPU_WORDS.search(str(error))
    return "a GPU" if is_refusal and GPU_WORDS.search(block) and not has_gpu() else None


def run(page):
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    missing, skipped_code = set(), ""
    for block in python_blocks(page):
        try:
            exec(compile(block, str(page), "exec"), vars(script))
        except Exception as error:
            if need := what_is_missing(block, error):
                missing.add(need)
            elif not (isinstance(error, NameError) and error.name in re.findall(r"\w+", skipped_code)):
                raise
            skipped_code += block
    if missing:
        print(f"\nsome blocks need {' and '.join(sorted(missing))}; the others passed")
        sys.exit(SKIPPED)


if __name__ == "__main__":
    run(Path(sys.argv.pop()))
