import doctest

from phikernels_cpu import simd


def test_the_example_in_the_introduction_runs():
    failed, attempted = doctest.testmod(simd)
    assert (failed, attempted) == (0, 8)
