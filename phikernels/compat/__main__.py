"""`python -m phikernels.compat`: run an unedited program with phikernels in place of spconv and torch_scatter."""

import importlib.util
import os
import runpy
import sys

import click

from phikernels.compat import install


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is the name of a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def parse(is_module: bool, program: str, args: tuple[str, ...]) -> tuple[bool, list[str]]:
    """Run the Python script PROGRAM with phikernels in place of spconv and torch_scatter, in its children too."""
    package = program.partition(".")[0]
    if not (package and importlib.util.find_spec(package) if is_module else os.path.exists(program)):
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
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        # `python -m` put the working directory on the path, where `python SCRIPT` puts the script's.
        sys.path[1] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
