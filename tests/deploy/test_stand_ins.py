import subprocess
import sys
from pathlib import Path


def test_programs_for_the_peers_leave_python():
    program = Path(__file__).with_name("under_compat.py")
    command = [sys.executable, "-m", "phikernels.compat", "-m", "pytest", "-q", "-p", "no:cacheprovider", program]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
