import importlib.util

from bridge.conftest import quiet_torch  # noqa: F401

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
