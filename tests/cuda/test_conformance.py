import pytest

import phikernels as phi
from phikernels import testing

pytestmark = pytest.mark.usefixtures("cupy")


def test_has_every_kernel_that_reference_has():
    def keys_of(backend):
        return {kernel.key._replace(backend="") for kernel in phi.kernels(backend=backend)}

    assert keys_of("cuda") == keys_of("reference")


def assert_passes(check):
    result = check.run()
    assert result.status == "passed", f"{check}: {result.reason}"


@pytest.mark.parametrize("check", testing.checks("cuda"), ids=str)
def test_passes_the_conformance_kit(check):
    assert_passes(check)


def test_passes_the_golden_cases(golden_dir):
    for check in testing.checks("cuda", cases=golden_dir):
        assert_passes(check)
