"""Hooks for PyInstaller, which finds them by the `pyinstaller40` entry point.

PyInstaller bundles what a program imports by statement. Plugins are found by entry point, and ops, kernels, samples and
commands by listing a package or by a "module:name" string, so these hooks add them.
"""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent / "hooks")]
