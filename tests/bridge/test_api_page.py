import runpy
from pathlib import Path

import phikernels.torch.nn as sparse_nn


def test_the_reference_is_up_to_date_and_names_every_layer(host_only):
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "api_page.py"))
    page = tool["PAGE"].read_text(encoding="utf-8")
    assert page == tool["render"](), "run python tools/api_page.py"
    assert [name for name in sparse_nn.__all__ if name not in page] == []
