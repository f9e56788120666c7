import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs Python in a new process, with more environment variables, and returns it once it has succeeded."""

    def run(*arguments, **environment):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
