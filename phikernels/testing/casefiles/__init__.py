"""Reads and writes cases as `.npz` files. docs/conformance.md defines the format, which old files must keep fitting."""

from phikernels.testing.casefiles.names import Arrays
from phikernels.testing.casefiles.reader import case_from, case_paths, load_case, unusable
from phikernels.testing.casefiles.writer import archive_of, archive_or_error, save_case, set_calls, write_archive

__all__ = [
    "Arrays",
    "archive_of",
    "archive_or_error",
    "case_from",
    "case_paths",
    "load_case",
    "save_case",
    "set_calls",
    "unusable",
    "write_archive",
]
