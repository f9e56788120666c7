"""Bundles the stand-in packages as source files, because `install` puts their folder on `sys.path`."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

datas = collect_data_files("phikernels.compat", include_py_files=True, subdir="peers")
hiddenimports = ["phikernels.torch", *collect_submodules("phikernels.compat")]
