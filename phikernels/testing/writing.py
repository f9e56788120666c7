"""Names and writes the files that the kit makes."""

import contextlib
import urllib.parse
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from phikernels.core.drafts import drafted

# Most file systems allow 255 bytes.
LONGEST_NAME = 200


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only if the block ends well. Missing folders are made."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafted(path) as draft, draft.open("wb") as file:
        yield file


def file_name(text: str) -> str:
    """Turn any text, such as a plugin's name, into a name that is safe in every file system."""
    name = urllib.parse.quote(text, safe="", errors="backslashreplace")
    return name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}-{zlib.crc32(name.encode()):08x}"
