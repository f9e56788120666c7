import os

import pytest
from cuda_shim.support import skip_unless_the_machine_runs

import phikernels as phi
from phikernels import testing

pytestmark = pytest.mark.usefixtures("cupy")


def test_has_every_kernel_that_reference_has():
    def keys_of(backend):
        return {kernel.key._replace(backend="") for kernel in phi.kernels(backend=backend)}

    assert keys_of("cuda") >= keys_of("reference")


@pytest.mark.parametrize("check", testing.checks("cuda"), ids=str)
def test_passes_the_conformance_kit(check):
    if check.variant:
        skip_unless_the_machine_runs(check.variant)
    result = check.run(effort=0)
    assert result.status == "passed", f"{check}: {result.reason}"


def default_kernels():
    """The shim needs minutes for the variations of each kernel's first dtype, and several times as long for all."""
    seen = set()
    for check in (check for check in testing.checks("cuda") if not check.variant):
        kernel = check.key._replace(dtype=None)
        variable = "PHIKERNELS_HUGE" if kernel in seen else "PHIKERNELS_SLOW"
        seen.add(kernel)
        yield pytest.param(check, marks=pytest.mark.skipif(not os.environ.get(variable), reason=f"set {variable}=1"))


@pytest.mark.parametrize("check", list(default_kernels()), ids=str)
def test_passes_a_share_of_the_variations(check):
    result = check.run(effort=0.03)
    assert result.status == "passed", f"{check}: {result.reason}"


def test_passes_the_golden_cases(golden_dir):
    """The default kernels must take every case. A variant may decline one, or lack its dtype."""
    for check in testing.checks("cuda", cases=golden_dir):
        result = check.run(effort=0)
        assert result.status == "passed" or (check.variant and result.status in ("declined", "not registered")), (
            f"{check}: {result.reason}"
        )
