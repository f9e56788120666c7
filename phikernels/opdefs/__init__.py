"""The built-in ops, one module for each family: schema, validation, and the link to the gradient op."""

import importlib
import pkgutil


def define_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
