"""Bundles the whole bridge, parts of which are imported on first use."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("phikernels.torch")
