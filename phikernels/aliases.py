"""Keeps the module paths of the first release working. Stored pickles name them, and programs may import them."""

import importlib
import sys

MOVED = {
    "core": "attributes devices dlpack dtypes geometry host interrupts layouts limits metas",
    "registry": "discovery entries hooks listing places schema signatures",
    "tensors": "comparison construction densify forms rulebooks sites",
    "dispatcher": (
        "bounds context execution explanations notices planning resolution results settings tracing transforms"
    ),
}
# The old path of a function or class, and its path now.
RENAMED = {
    "dispatcher.dispatch": "dispatcher.calls.dispatch",
    "dispatcher.explain": "dispatcher.calls.explain",
    "dispatcher.infer": "dispatcher.calls.infer",
    "tensors.Tensor": "tensors.base.Tensor",
    "tensors.tensor": "tensors.conversion.tensor",
    "tracing.Call": "dispatcher.tracing.TraceRecord",
}


def install() -> None:
    for folder, names in MOVED.items():
        for name in names.split():
            module = sys.modules[f"phikernels.{name}"] = importlib.import_module(f"phikernels.{folder}.{name}")
            setattr(sys.modules["phikernels"], name, module)
    for old, new in RENAMED.items():
        (old_module, old_name), (module_name, name) = (f"phikernels.{path}".rsplit(".", 1) for path in (old, new))
        setattr(sys.modules[old_module], old_name, getattr(sys.modules[module_name], name))
