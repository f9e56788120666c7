import os
import subprocess
import sys

import pytest


class Site:
    """A folder that projects are really installed into, and the Python processes that see it."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, *projects):
        offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
        done = self.python("-m", "pip", "install", "--target", self.folder, *offline, *projects)
        assert done.returncode == 0, done.stderr

    def python(self, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PHIKERNELS_")}
        environment |= {"PYTHONPATH": str(self.folder), **variables}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=self.folder.parent, capture_output=True, text=True)

    def phikernels(self, *arguments):
        return self.python("-m", "phikernels", *arguments)

    def prints(self, code, **variables):
        done = self.python("-c", code, **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("plugins") / "site")
