import pytest
from cpu import workload

import phikernels as phi


@pytest.mark.parametrize("width", [48, 128])
def test_rows_of_whole_vectors_agree_with_reference(width):
    """These run without masks, which the conformance kit's odd widths never do."""
    with phi.options(backends=["cpu"], verify=True), phi.trace() as traced:
        for call in workload.calls(width, side=12):
            workload.results(*call)
    assert len(traced) == 18
