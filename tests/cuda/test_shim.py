"""The shim catches the faults that it is there for. Each kernel here has one planted in it."""

from collections import namedtuple

import numpy as np
import pytest

from phikernels_cuda import runtime
from phikernels_cuda.runtime import programs

FAULTY = """
KERNEL reads_past_the_end(float* x) { x[0] = x[threadIdx.x + 1]; }
KERNEL writes_before_the_start(float* x) { x[(int)threadIdx.x - 1] = 0; }
KERNEL loads_misaligned(float* x) { x[0] = load<4>(x + 1)[0]; }
KERNEL skips_a_shuffle(float* x) { if (threadIdx.x) x[0] = __shfl_sync(ALL_LANES, x[1], 1); }
KERNEL skips_a_barrier(float* x) { if (threadIdx.x < 32) __syncthreads(); }
KERNEL divides_by_zero(float* x) { x[0] = 7 / (int)x[1]; }
KERNEL lacks_a_barrier(float* x) {
  __shared__ float values[BLOCK];
  values[threadIdx.x] = 1;
  x[threadIdx.x] = values[BLOCK - 1 - threadIdx.x];
}
KERNEL takes_an_int(int count) {}
struct Span {
  const T* data;
  i64 first, last;
};
KERNEL takes_a_struct(Span span) {}
"""


@pytest.fixture
def launch(machine, monkeypatch):
    common = programs._text("runtime/common.cuh")
    monkeypatch.setattr(programs, "_text", lambda name: common + FAULTY)
    return programs.Program("faulty", block=64)(np.float32)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("reads_past_the_end", "a read out of bounds, in thread 63"),
        ("writes_before_the_start", "a write out of bounds, in thread 0"),
        ("loads_misaligned", "misaligned"),
        ("skips_a_shuffle", "skipped a warp operation"),
        ("skips_a_barrier", "skipped a barrier"),
        ("divides_by_zero", "division by zero"),
    ],
)
def test_a_fault_in_a_kernel_is_reported(launch, name, fault):
    with pytest.raises(AssertionError, match=fault):
        launch(name, 64, runtime.zeros(64, np.float32))


def test_a_missing_barrier_reads_poison(launch):
    x = runtime.zeros(64, np.float32)
    launch("lacks_a_barrier", 64, x)
    assert (x.get()[:32] > 1e38).all()


def test_an_argument_of_the_wrong_type_or_width_is_reported(launch):
    with pytest.raises(AssertionError, match="float64 was passed as float"):
        launch("lacks_a_barrier", 64, runtime.zeros(64, np.float64))
    with pytest.raises(AssertionError, match="int64 was passed as int"):
        launch("takes_an_int", 64, 1)


def test_a_struct_whose_members_differ_from_the_kernels_is_reported(launch):
    span, data = namedtuple("Span", "data first last"), runtime.zeros(1, np.float32)
    launch("takes_a_struct", 64, span(data, 0, 1))
    for wrong, fault in [
        (namedtuple("Span", "data last first")(data, 1, 0), "were passed as Span"),
        (span(runtime.zeros(1, np.int32), 0, 1), r"Span.data is T\*, but was given int32"),
        (span(data, 0.0, 1), "Span.first is i64"),
    ]:
        with pytest.raises(AssertionError, match=fault):
            launch("takes_a_struct", 64, wrong)
