"""`python -m phikernels.compat`: run an unedited program with phikernels in place of spconv and torch_scatter."""

import importlib.util
import runpy
import sys
import types
from pathlib import Path

import click

from phikernels.compat import install


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is the name of a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def parse(is_module: bool, program: str, args: tuple[str, ...]) -> tuple[bool, list[str]]:
    """Run the Python script PROGRAM with phikernels in place of spconv and torch_scatter, in its children too."""
    package = program.partition(".")[0]
    if not (package and importlib.util.find_spec(package) if is_module else Path(program).is_file()):
        raise click.BadParameter(f"there is no {'module' if is_module else 'file'} {program!r}", param_hint="PROGRAM")
    return is_module, [program, *args]


def main() -> None:
    # The program runs outside click, which would turn its KeyboardInterrupt or EOFError into "Aborted!".
    try:
        parsed = parse.main(prog_name="python -m phikernels.compat", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    if isinstance(parsed, int):
        sys.exit(parsed)
    is_module, sys.argv = parsed
    script = Path(sys.argv[0]).absolute()
    install()
    if not sys.flags.safe_path:
        _put_own_folder_first(sys.path[1] if is_module else str(script.resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    # runpy would give `__file__` and `sys.argv[0]` one value, and take the module away while its threads still run.
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    program.__file__ = str(script)
    exec(compile(script.read_bytes(), script, "exec"), vars(program))


def _put_own_folder_first(folder: str) -> None:
    """Replace the working directory, which `python -m` put on the path. Programs read their folder as `sys.path[0]`."""
    del sys.path[1]
    has_own_copy = any(Path(folder, peer.name, "__init__.py").exists() for peer in Path(sys.path[0]).iterdir())
    sys.path.insert(1 if has_own_copy else 0, folder)


if __name__ == "__main__":
    main()
