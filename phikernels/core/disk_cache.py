"""Keeps a backend's compiled code on disk, one file for each piece."""

import contextlib
import os
import tempfile
import uuid
import zlib
from pathlib import Path

# Edits, upgrades and other processors leave files that nothing will read again. Past this size the oldest are deleted.
MAX_BYTES = 256 * 2**20


class DiskCache:
    """Keeps a backend's compiled code on disk, within 256 MiB. Any number of processes can share a folder.

    It writes to the first of `folders` that accepts files, and reads from that one and from those that are read-only.
    Name each piece of code by a digest of everything that it depends on, so that no file goes out of date.
    """

    def __init__(self, folders: list[Path]) -> None:
        self.writable = next(filter(_accepts_files, folders), None)
        read_only = [folder for folder in folders if os.path.isdir(folder) and not _accepts_files(folder)]
        # Why something could not be saved.
        self.failure = None if self.writable else f"none of {', '.join(map(str, folders))} can be written to"
        self._readable = [self.writable, *read_only] if self.writable else read_only

    def load(self, name: str) -> bytes | None:
        """Return what was saved under `name`, or None if no sound copy exists."""
        for folder in self._readable:
            # The compressed form has a checksum, so damaged machine code is never run.
            with contextlib.suppress(OSError, zlib.error):
                return zlib.decompress((folder / f"{name}.nbc").read_bytes())
        return None

    def save(self, name: str, content: bytes) -> None:
        """Write the whole file or nothing. A full disk is no error: the next process compiles again."""
        if self.writable is None:
            return
        draft = self.writable / f"{uuid.uuid4().hex}.tmp"
        try:
            draft.write_bytes(zlib.compress(content, 1))
            draft.replace(self.writable / f"{name}.nbc")
        except OSError as error:
            self.failure = f"{self.writable}: {error.strerror}"
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            _delete_oldest(self.writable)


def _accepts_files(folder: Path) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def _delete_oldest(folder: Path) -> None:
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith((".nbc", ".tmp"))]
    size = 0
    for status, path in sorted(files, key=lambda file: file[0].st_mtime, reverse=True):
        size += status.st_size
        if size > MAX_BYTES:
            os.unlink(path)
