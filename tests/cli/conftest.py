import pytest
from click.testing import CliRunner

import phikernels as phi
from phikernels.cli import main


@pytest.fixture
def cli():
    """Runs a command in this process and checks its exit status. An exception that escapes it fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def mistake(cli):
    """The one line that a command prints for a usage mistake."""

    def run(*arguments):
        result = cli(*arguments, status=2)
        assert result.stdout == ""
        (message,) = result.stderr.splitlines()
        return message

    return run


@pytest.fixture
def acme(scratch_registry):
    """Registers a function as a float32 kernel of a new backend, which outranks the others."""

    def register(op, function, layout="any", probe=None, **options):
        phi.register_backend(phi.Backend("acme", place="cpu", priority=20, probe=probe))
        phi.register_kernel(op, backend="acme", layout=layout, dtypes=["float32"], **options)(function)

    return register
