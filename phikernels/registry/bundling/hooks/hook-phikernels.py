"""Bundles phikernels and every installed plugin: their modules, data files and entry points."""

from importlib import util

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

from phikernels.registry.discovery import entry_points

# These import torch, which is large. They have hooks of their own, which run if the program imports them.
LEFT_OUT = ("phikernels.torch", "phikernels.compat")


def is_wanted(module: str) -> bool:
    return not any(f"{module}.".startswith(f"{name}.") for name in LEFT_OUT)


points = entry_points()
# The cuda backend imports CuPy by name.
hiddenimports = ["cupy"] if util.find_spec("cupy") else []
datas = []
for package in sorted({"phikernels", *(point.module.partition(".")[0] for point in points)}):
    hiddenimports += collect_submodules(package, filter=is_wanted)
    datas += collect_data_files(package)
for distribution in sorted({point.dist.name for point in points if point.dist}):
    datas += copy_metadata(distribution)
