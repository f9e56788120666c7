import pytest
from cpu import workload

import phikernels as phi
from phikernels_cpu.primitives import scatter


@pytest.mark.parametrize("small_call", [0, scatter.SMALL_CALL], ids=["sorted", "one pass"])
@pytest.mark.parametrize("width", [48, 128])
def test_rows_of_whole_vectors_agree_with_reference(monkeypatch, width, small_call):
    """Cover strips that the conformance kit's widths may miss.

    A row of 128 fills every strip, so it needs no masks. One of 48 is three AVX-512 vectors, which a product handles
    as four under a mask, or six AVX2 vectors, which a reduction takes as three pairs.
    """
    monkeypatch.setattr(scatter, "SMALL_CALL", small_call)
    with phi.options(backends=["cpu"], verify=True), phi.trace() as traced:
        for call in workload.calls(width, side=12):
            workload.results(*call)
    assert len(traced) == 19
