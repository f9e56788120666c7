"""Keeps compilers' results in the user's cache folder, where every checkout and every later run finds them."""

import hashlib
import os
import tempfile
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "phikernels-tests"


def made_once(inputs, suffix, make):
    """Return the file for `inputs`, which must hold all that its content depends on. `make(path)` writes a new one."""
    path = FOLDER / (hashlib.sha256(repr(inputs).encode()).hexdigest() + suffix)
    if not path.exists() or not path.stat().st_size:
        FOLDER.mkdir(parents=True, exist_ok=True)
        # The file appears by a rename, so parallel test processes never see half of one.
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            make(Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    return path
