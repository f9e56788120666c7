"""`phikernels new-backend`."""

import keyword
import re
import shlex
import string
from importlib import metadata, resources
from pathlib import Path

import click

import phikernels as phi
from phikernels.cli.output import say

# Each file of a new project, and the template that it is made from.
FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "phikernels_$name/__init__.py": "plugin.py.in",
    "phikernels_$name/kernels.py": "kernels.py.in",
    "tests/test_conformance.py": "test_conformance.py.in",
}


@click.command()
@click.argument("name")
@click.option("--dir", "folder", metavar="DIR", type=Path, help="A new or empty folder. [default: ./phikernels-NAME]")
def command(name: str, folder: Path | None) -> None:
    """Start a plugin project for a backend called NAME.

    It installs with pip, and its one kernel passes `phikernels check`. No file is ever overwritten.
    """
    _check_name(name)
    folder = folder or Path(f"phikernels-{name}")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise click.UsageError(f"{folder} already exists and is not an empty folder; choose another with --dir")
        _write_project(name, folder)
    except OSError as error:
        raise click.UsageError(f"cannot write the project: {error}") from None
    say(f"Wrote {folder}. Next:\n")
    say(f"  pip install -e {shlex.quote(str(folder.absolute()))}")
    say(f"  phikernels check --backend {name}")


def _check_name(name: str) -> None:
    # It also ends the name of a distribution, which allows less than Python does.
    if keyword.iskeyword(name) or not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII):
        raise click.UsageError(
            f"NAME must be an ASCII identifier that neither starts nor ends with _, such as my_backend; got {name!r}"
        )
    if name.lower() in metadata.distribution("phikernels").entry_points.select(group="phikernels").names:
        raise click.UsageError(f"NAME {name!r} is taken by a built-in backend")


def _write_project(name: str, folder: Path) -> None:
    def filled(text: str) -> str:
        return string.Template(text).substitute(name=name, version=phi.__version__, api_version=phi.API_VERSION)

    templates = resources.files("phikernels.cli") / "template"
    for target, template in FILES.items():
        path = folder / filled(target)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(filled((templates / template).read_text(encoding="utf-8")))
