"""Writes a file so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch path to write to, and move what was written there to `path` when the block ends normally.

    After a failure, `path` is as it was and no scratch file remains. The scratch path has the same name as `path`,
    because NumPy and Matplotlib choose a format by the suffix. The parent folder must exist.
    """
    given = Path(path)
    # A pipe or a device, such as /dev/stdout, is written to and must not be replaced.
    if given.exists() and not (given.is_file() or given.is_dir()):
        yield given
        return
    target = Path(os.path.realpath(given))
    try:
        # Beside the target, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as scratch:
            draft = Path(scratch, given.name or target.name)
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        # The reader of the message has never heard of the scratch path.
        raise OSError(error.errno, error.strerror, str(given)) from error
