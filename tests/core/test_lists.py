from __future__ import annotations

import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi

pytestmark = pytest.mark.usefixtures("scale")


@pytest.fixture
def stack():
    @phi.define_op("acme.stack", grad="acme.stack_grad")
    def stack(xs: list[phi.Meta], *, axis: int = 0) -> phi.Meta:
        return phi.Meta((len(xs), *xs[0].shape), xs[0].dtype)

    @phi.define_op("acme.stack_grad", outputs=("xs_grad",), key="out_grad", shape_only=("xs",))
    def stack_grad(xs: list[phi.Meta], out_grad: phi.Meta) -> list[phi.Meta]:
        return xs

    register(lambda ctx, xs: np.stack([x.data for x in xs]), op="acme.stack")
    register(lambda ctx, xs, out_grad: list(out_grad.data.copy()), op="acme.stack_grad")
    return stack


@pytest.fixture
def chunk():
    @phi.define_op("acme.chunk", outputs=("outs",), grad="acme.chunk_grad")
    def chunk(x: phi.Meta, *, parts: int) -> list[phi.Meta]:
        return [phi.Meta((x.shape[0] // parts,), x.dtype)] * parts

    @phi.define_op("acme.chunk_grad", outputs=("x_grad",))
    def chunk_grad(x: phi.Meta, outs_grad: list[phi.Meta]) -> phi.Meta:
        return x

    register(lambda ctx, x, *, parts: np.split(x.data.copy(), parts), op="acme.chunk")
    register(lambda ctx, x, outs_grad: np.concatenate([each.data for each in outs_grad]), op="acme.chunk_grad")
    return chunk


def values(tensors):
    return [each.numpy().tolist() for each in tensors]


@pytest.mark.parametrize("container", [list, tuple])
def test_a_kernel_gets_a_list_of_converted_tensors(stack, container):
    xs = container([X, phi.tensor(X + 2), np.arange(4, dtype=">f4")[::2], np.arange(4, dtype="f4")[::-2]])
    assert phi.ops.acme.stack(xs).numpy().tolist() == [[1, 2], [3, 4], [0, 2], [3, 1]]
    assert [str(each) for each in phi.explain("acme.stack", xs).transforms] == ["xs[3]: memory strided -> contiguous"]


def test_lists_of_other_lengths_get_their_own_plans(stack):
    assert [stack([phi.tensor(X)] * count).shape for count in (1, 2, 1)] == [(1, 2), (2, 2), (1, 2)]


def test_the_first_member_gives_the_key(stack):
    assert phi.explain("acme.stack", [X.astype("int8"), X]).dtype == np.int8
    assert phi.infer("acme.stack", [phi.Meta((3,), "float32")] * 2).shape == (2, 3)


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        (X, "xs must be a list of tensors, got one tensor"),
        ([], "xs must hold at least one tensor"),
        ([X, None], r"xs\[1\] must be a tensor, got None"),
        ([X, "text"], r"xs\[1\] must be numeric"),
    ],
)
def test_a_bad_list_is_refused_by_name(stack, xs, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"^acme.stack: {message}"):
        stack(xs)


def test_members_on_a_device_give_the_place(stack, device):
    with phi.options(fallback="allow"):
        assert stack([X, phi.tensor(X, place="mock:1")]).place == "mock:1"
    with pytest.raises(phi.InvalidArgumentError, match=r"xs\[0\] is on mock:0 and xs\[1\] is on mock:1"):
        stack([phi.tensor(X, place="mock:0"), phi.tensor(X, place="mock:1")])


@pytest.mark.parametrize(("parts", "expected"), [(1, [[1, 2]]), (2, [[1], [2]])])
def test_the_caller_gets_a_list_even_of_one(chunk, parts, expected):
    outs = chunk(X, parts=parts)
    assert (type(outs), values(outs)) == (list, expected)


def test_a_list_of_the_wrong_length_names_the_kernel(chunk):
    register(lambda ctx, x, *, parts: [x.data.copy()], op="acme.chunk", override=True)
    with pytest.raises(phi.VerificationError, match="returned a list of 1 for outs, but the op infers a list of 2"):
        chunk(X, parts=2)


def test_a_list_may_be_one_of_several_outputs():
    @phi.define_op("acme.both", outputs=("total", "parts"))
    def both(x: phi.Meta) -> tuple[phi.Meta, list[phi.Meta]]:
        return x, [x, x]

    register(lambda ctx, x: (x.data * 2, (x.data + 0, x.data + 1)), op="acme.both")
    total, parts = both(X)
    assert values([total, *parts]) == [[2, 4], [1, 2], [2, 3]]


def test_a_list_of_metas_for_several_outputs_declares_no_list():
    @phi.define_op("acme.pair", outputs=("a", "b"))
    def pair(x: phi.Meta) -> list[phi.Meta]:
        return [x, x]

    register(lambda ctx, x: [x.data + 0, x.data + 1], op="acme.pair")
    assert type(pair(X)) is tuple and values(pair(X)) == [[1, 2], [2, 3]]


def test_the_gradient_of_a_list_is_a_list(stack, chunk):
    (xs_grad,) = phi.vjp("acme.stack", [X, X])[1](np.array([[1, 2], [3, 4]], np.float32))
    assert values(xs_grad) == [[1, 2], [3, 4]]
    _, pullback = phi.vjp("acme.chunk", X, parts=2)
    assert values(pullback([X[1:], X[:1]])) == [[2, 1]]
    assert values(pullback([None, X[:1]])) == [[0, 1]]


def test_bounds_apply_to_every_member():
    @phi.define_op("acme.take", bounds=lambda x, indices: {"indices": range(x.shape[0])})
    def take(x: phi.Meta, indices: list[phi.Meta]) -> phi.Meta:
        return x

    register(lambda ctx, x, indices: x.data.copy(), op="acme.take")
    with pytest.raises(phi.OutOfRangeError, match=r"indices\[1\]\[0\] is 2"):
        take(X, [[0, 1], [2]])
