"""`phikernels new-backend`."""

import contextlib
import keyword
import re
import shlex
import string
from importlib import resources
from pathlib import Path

import click

import phikernels as phi
from phikernels.cli.output import say
from phikernels.core.drafts import drafted

# Each file of a new project, and the template that it is made from.
FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "phikernels_$name/__init__.py": "plugin.py.in",
    "phikernels_$name/kernels.py": "kernels.py.in",
    "tests/test_conformance.py": "test_conformance.py.in",
}
DEVICE_FILES = FILES | {
    "README.md": "device/README.md.in",
    "phikernels_$name/__init__.py": "device/plugin.py.in",
    "phikernels_$name/device.py": "device/device.py.in",
    "phikernels_$name/kernels.py": "device/kernels.py.in",
}
BUILT_IN_BACKENDS = ("composite", "cpu", "cuda", "reference")
BUILT_IN_PLACES = ("cpu", "cuda", "gpu")


@click.command()
@click.argument("name")
@click.option("--dir", "folder", metavar="DIR", type=Path, help="A new or empty folder. [default: ./phikernels-NAME]")
@click.option("--device", is_flag=True, help="Give the backend a place of its own, NAME:N, with separate memory.")
def command(name: str, folder: Path | None, device: bool) -> None:
    """Start a plugin project for a backend called NAME.

    It installs with pip, and its one kernel passes `phikernels check`. No file is ever overwritten.
    """
    _check_name(name, device)
    folder = folder or Path(f"phikernels-{name}")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise click.UsageError(f"{folder} already exists and is not an empty folder; choose another with --dir")
        _write_all(folder.resolve(), _project(name, DEVICE_FILES if device else FILES))
    except OSError as error:
        raise click.UsageError(f"cannot write the project in {folder}: {error.strerror}") from None
    say(f"Wrote {folder}. Next:\n")
    say(f"  pip install -e {shlex.quote(str(folder.absolute()))}")
    say(f"  phikernels check --backend {name}")


def _check_name(name: str, is_device: bool) -> None:
    # It also ends the name of a distribution, which allows less than Python does.
    if keyword.iskeyword(name) or not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII):
        raise click.UsageError(
            f"NAME must be an ASCII identifier that neither starts nor ends with _, such as my_backend; got {name!r}"
        )
    if name.lower() in BUILT_IN_BACKENDS:
        raise click.UsageError(f"NAME {name!r} is taken by a built-in backend")
    if is_device and name.lower() in BUILT_IN_PLACES:
        raise click.UsageError(f"NAME {name!r} is taken by a built-in place")


def _project(name: str, files: dict[str, str]) -> dict[str, str]:
    """Return the text of each file, by its path within the project."""
    # Places are looked up in lower case.
    fields = {"name": name, "place": name.lower(), "version": phi.__version__, "api_version": phi.API_VERSION}

    def filled(text: str) -> str:
        return string.Template(text).substitute(fields)

    templates = resources.files("phikernels.cli") / "template"
    return {filled(path): filled((templates / source).read_text(encoding="utf-8")) for path, source in files.items()}


def _write_all(folder: Path, texts: dict[str, str]) -> None:
    """Write every file or none. A folder that exists is not replaced, because a shell may be in it."""
    with contextlib.ExitStack() as stack:
        drafts: dict[Path, Path] = {}
        for name, text in texts.items():
            path = folder / name
            outermost_new = next((parent for parent in reversed(path.parents) if not parent.exists()), path)
            if outermost_new not in drafts:
                drafts[outermost_new] = stack.enter_context(drafted(outermost_new))
            draft = drafts[outermost_new] / path.relative_to(outermost_new)
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
