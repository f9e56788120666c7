from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from core.mocks import MockArray, X, register

import phikernels as phi

pytestmark = pytest.mark.usefixtures("scale")


@pytest.fixture
def received():
    """Calls an op that has an attribute of each type, and returns the one given as its body and kernel saw it."""
    seen = []

    @phi.define_op("acme.typed")
    def typed(
        x: phi.Meta,
        *,
        scalar: phi.Scalar = 0,
        ints: "phi.IntArray" = (),
        dtype: phi.DataType | None = None,
        place: phi.Place = "cpu",
        scalars: list[phi.Scalar] = (),
        free: int = 0,
    ):
        seen.append(locals())
        return x

    register(lambda ctx, x, **attrs: seen.append(attrs) or x.data.copy(), op="acme.typed")

    def call(name, value):
        typed(X, **{name: value})
        assert all(repr(each[name]) == repr(seen[-1][name]) for each in seen[-2:])
        return seen[-1][name]

    return call


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        *(("scalar", given, 2.5) for given in (np.float32(2.5), np.array(2.5), phi.tensor(2.5), Fraction(5, 2))),
        ("scalar", ml_dtypes.bfloat16(2.5), 2.5),
        ("scalar", np.uint8(3), 3),
        ("scalar", np.True_, True),
        ("scalar", np.complex64(1j), 1j),
        *(("ints", given, (2, 3)) for given in ([2, 3], range(2, 4), np.array([2, 3], ">i2"), phi.tensor([2, 3]))),
        ("ints", [np.int8(2), phi.tensor(3)], (2, 3)),
        ("ints", 4, (4,)),
        *(("dtype", given, np.dtype("f4")) for given in ("float32", "FLOAT32", np.float32, ">f4", "torch.float32")),
        ("dtype", None, None),
        ("place", "CPU", phi.Place("cpu")),
        ("scalars", np.array([1.5, 2]), (1.5, 2.0)),
        ("free", "anything", "anything"),
    ],
)
def test_every_usual_spelling_arrives_in_one_form(received, name, given, expected):
    found = received(name, given)
    assert (type(found), repr(found)) == (type(expected), repr(expected))


def test_torchs_spellings_arrive_in_the_same_form(received):
    torch = pytest.importorskip("torch")
    assert repr(received("scalar", torch.tensor(2.5, requires_grad=True))) == "2.5"
    assert received("ints", torch.tensor([2, 3])) == received("ints", torch.Size([2, 3])) == (2, 3)
    assert received("dtype", torch.bfloat16) == ml_dtypes.bfloat16
    assert received("place", torch.device("cpu")) == "cpu"


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *(("scalar", given) for given in ("1", None, [1], X, np.array("a"))),
        *(("ints", given) for given in ([1.5], X, "12", [[1]], [True], None, np.ones((1, 1), int))),
        *(("dtype", given) for given in ("float33", object, 3)),
        *(("place", given) for given in ("moon", 0, None)),
    ],
)
def test_anything_else_is_refused_by_name(received, name, given):
    with pytest.raises(phi.InvalidArgumentError, match=f"^acme.typed: {name}"):
        received(name, given)


@pytest.fixture
def ones():
    @phi.define_op("acme.ones")
    def ones(*, shape: phi.IntArray, dtype: phi.DataType = "float32", place: phi.Place = "cpu") -> phi.Meta:
        return phi.Meta(shape, dtype)

    register(lambda ctx, *, shape, dtype: np.ones(shape, dtype), op="acme.ones", dtypes=["float32", "bool"])
    return ones


def test_an_op_with_no_tensor_takes_its_key_from_its_first_output(ones):
    assert ones(shape=[2], dtype=bool).numpy().tolist() == [True, True]
    with pytest.raises(phi.KernelNotFoundError, match=r"no kernel for \(cpu, dense, int8\)"):
        ones(shape=[2], dtype="int8")


def test_the_place_attribute_places_the_call(ones, device):
    with pytest.warns(phi.FallbackWarning):
        assert ones(shape=[2], place="pretend:1").place == "mock:1"
    register(lambda ctx, *, shape, dtype, place: MockArray(X * 7, place.device), "mocked", op="acme.ones")
    out = ones(shape=[2], place="mock:1")
    assert (out.place, out.numpy().tolist()) == ("mock:1", [7, 14])


def test_a_key_argument_that_is_declared_optional_passes_its_role_on():
    @phi.define_op("acme.either")
    def either(x: phi.Meta | None, y: phi.Meta):
        return y

    assert phi.explain("acme.either", None, X).dtype == np.float32


@pytest.mark.parametrize("body", [lambda x, y: y and x, lambda x, y: phi.Meta(y.shape, x.dtype)])
def test_a_body_or_kernel_that_fails_on_none_names_the_argument(body):
    op = phi.define_op("acme.needs")(body)
    register(lambda ctx, x, y: x.data + y.data, op="acme.needs")
    with pytest.raises(phi.InvalidArgumentError, match=r"^acme.needs: y must be a tensor, got None"):
        op(X, None)


@pytest.mark.parametrize("dtype", ["bool", "complex64", "float8_e4m3fn", "float8_e5m2", "int4", "uint2"])
def test_every_dtype_can_be_in_a_key(dtype):
    register(lambda ctx, x: x.data.copy(), dtypes=[dtype])
    out = phi.ops.scale(np.array([0, 1]).astype(dtype))
    assert (out.dtype.name, out.numpy().astype(complex).tolist()) == (dtype, [0, 1])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "bool", "complex64"])
def test_torchs_dtypes_cross_both_ways(dtype):
    torch = pytest.importorskip("torch")
    original = torch.tensor([0.0, 1.0]).to(getattr(torch, dtype))
    crossed = phi.tensor(original)
    assert (crossed.dtype.name, crossed.numpy().astype(complex).tolist()) == (dtype, [0, 1])
    assert torch.from_dlpack(crossed).dtype == original.dtype


def test_a_lazily_negated_or_conjugated_torch_tensor_is_read_rightly():
    torch = pytest.importorskip("torch")
    conjugate = torch.tensor([1 + 2j]).conj()
    assert phi.ops.relu(conjugate.imag).numpy().tolist() == [0]
    assert phi.tensor(conjugate).numpy().tolist() == [1 - 2j]


def test_explain_and_infer_take_a_tensor_that_requires_a_gradient():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, requires_grad=True)
    assert phi.explain("relu", x).kernel and phi.infer("relu", x).shape == (2,)


def test_a_torch_tensor_on_the_meta_device_stands_for_a_meta():
    torch = pytest.importorskip("torch")
    x = torch.empty(2, 3, dtype=torch.bfloat16, device="meta", requires_grad=True)
    assert phi.infer("concat", [x, x]) == phi.Meta((4, 3), "bfloat16")
    assert phi.explain("relu", x).dtype == ml_dtypes.bfloat16
