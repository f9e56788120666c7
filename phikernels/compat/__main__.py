"""`python -m phikernels.compat`: run an unedited program with phikernels in place of spconv and torch_scatter."""

import sys
from pathlib import Path

import click

from phikernels.compat import install
from phikernels.core.programs import Program
from phikernels.errors import InvalidArgumentError


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is the name of a module, as for `python -m`.")
@click.argument("program")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def parse(is_module: bool, program: str, args: tuple[str, ...]) -> Program:
    """Run the Python script PROGRAM with phikernels in place of spconv and torch_scatter, in its children too."""
    parsed = Program(program, args, is_module)
    try:
        parsed.enter()
    except InvalidArgumentError as error:
        raise click.BadParameter(str(error), param_hint="PROGRAM") from None
    return parsed


def main() -> None:
    # The program runs outside click, which would turn its KeyboardInterrupt or EOFError into "Aborted!".
    try:
        parsed = parse.main(prog_name="python -m phikernels.compat", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    if isinstance(parsed, int):
        sys.exit(parsed)
    install()
    peers, folder = sys.path[:2]
    # Programs read their folder as `sys.path[0]`, so it stays first unless it has its own copy of a library.
    has_own_copy = any(Path(folder, peer.name, "__init__.py").exists() for peer in Path(peers).iterdir())
    if not sys.flags.safe_path and not has_own_copy:
        sys.path[:2] = folder, peers
    parsed.run()


if __name__ == "__main__":
    main()
