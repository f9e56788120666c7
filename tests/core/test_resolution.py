import itertools

import numpy as np
import pytest
from core.mocks import X, add_backend, register, scale_kernel, server

import phikernels as phi
from phikernels.registry.tables import registry

pytestmark = pytest.mark.usefixtures("scale")


def reasons(explanation):
    return {loser.backend: loser.reason for loser in explanation.rejected}


def test_the_built_in_order_on_the_host_is_cpu_and_then_reference():
    explanation = phi.explain("mode", X)
    assert explanation.kernel.key == ("mode", "cpu", phi.Layout.ANY, np.float32)
    assert reasons(explanation)["reference"] == "has priority 0, below cpu's 10"


def test_backends_go_by_falling_priority_and_then_by_name():
    for name, priority, winner in [("low", -1, "low"), ("b", 5, "b"), ("c", 5, "b"), ("a", 5, "a"), ("z", 6, "z")]:
        add_backend(name, priority)
        assert server() == phi.explain("scale", X).kernel.key.backend == winner


def test_the_exact_layout_comes_before_any_but_only_within_a_backend():
    image = phi.tensor(np.ones((1, 1, 1, 1), np.float32), layout="nchw")
    add_backend("first", 1)
    register(scale_kernel, "first", layout=phi.Layout.NCHW)
    assert phi.explain("scale", image).kernel.key.layout is phi.Layout.NCHW
    assert phi.explain("scale", X).kernel.key.layout is phi.Layout.ANY
    add_backend("higher", 2)
    assert server(x=image) == "higher"


def test_any_does_not_match_sparse_or_ragged():
    register(scale_kernel)
    for x in (phi.ragged(X, lengths=[2]), phi.sparse_coo([[0, 1]], X, (2,))):
        with pytest.raises(phi.KernelNotFoundError, match=f"takes any dense layout, not {x.layout}"):
            server(x=x)


def test_a_backend_without_the_dtype_is_passed_over_and_nothing_is_cast():
    register(scale_kernel)
    add_backend("wide", dtypes=["float64"])
    assert (server(), server(x=X.astype("float64"))) == ("acme", "wide")
    with pytest.raises(phi.KernelNotFoundError) as caught:
        server(x=X.astype("int16"))
    lines = [" ".join(line.split()) for line in str(caught.value).splitlines()]
    assert lines[0] == "scale has no kernel for (cpu, dense, int16)"
    assert {"acme takes float32", "wide takes float64"} < set(lines)
    assert "phikernels list scale" in lines[-1]


def test_the_key_comes_from_the_argument_that_the_op_names():
    phi.define_op("second", key="y")(lambda x, y: y)
    register(lambda ctx, x, y: y.data.copy(), op="second")
    assert phi.ops.second([1], X).dtype == np.float32


def test_chosen_backends_alone_are_tried_in_their_order():
    add_backend("high", 2)
    add_backend("low", 1)
    with phi.options(backends=["acme", "low", "high"]):
        assert server() == "low"
    with phi.options(backends=["acme"]), pytest.raises(phi.KernelNotFoundError, match="not among the chosen"):
        server()


def test_supports_sees_metas_and_attributes_and_is_asked_on_every_call():
    asked, refusal = [], [None]

    def supports(x, **attrs):
        asked.append((x, attrs))
        return refusal[0]

    add_backend("low")
    register(scale_kernel, supports=supports)
    assert server(factor=2) == "acme"
    assert asked == [(phi.Meta((2,), "float32"), {"factor": 2})]
    refusal[0] = "it is busy"
    assert server(factor=2) == "low"
    assert reasons(phi.explain("scale", X))["acme"] == "declines: it is busy"


def test_a_kernel_that_declines_the_exact_layout_leaves_the_call_to_any():
    register(scale_kernel, layout="dense", supports=lambda x: "too short")
    register(scale_kernel)
    assert phi.explain("scale", X).kernel.key.layout is phi.Layout.ANY


def test_a_kernel_that_leaves_out_an_attribute_serves_only_its_default():
    register(lambda ctx, x: None, op="mode")
    for attrs, winner in [({}, "acme"), ({"axis": 1, "keepdim": 0}, "acme"), ({"axis": 0}, "cpu")]:
        explanation = phi.explain("mode", X[None], **attrs)
        assert explanation.kernel.key.backend == winner
    assert "cannot honour axis=0" in reasons(explanation)["acme"]


def test_a_call_that_differs_only_in_size_is_not_decided_again():
    register(scale_kernel)
    assert phi.explain("scale", np.ones(3, np.float32)) is phi.explain("scale", np.ones(4, np.float32), factor=2)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (scale_kernel, {}),
        (lambda ctx, x: None, {}),
        (scale_kernel, {"supports": lambda x: "it is short" if x.shape[0] < 4 else None}),
        (scale_kernel, {"inputs": {"x": phi.Arg(layout=phi.Layout.NCHW)}}),
        (scale_kernel, {"inputs": {"x": phi.Arg(dtype="float32")}, "dtypes": ["float32", "float64"]}),
    ],
    ids=["plain", "no attribute", "supports", "layout", "dtype"],
)
def test_no_decision_depends_on_the_call_before(function, keywords):
    add_backend("low", dtypes=["float32", "float64"])
    register(function, **keywords)
    long = np.ones(8, np.float32)
    arrays = [X, long, long[::2], long.astype(np.float64), long.reshape(1, 2, 2, 2)]
    calls = list(itertools.product(arrays, [1.0, 2.0], [None, ["low"]]))

    def decide(x, factor, backends):
        with phi.options(backends=backends):
            return phi.explain("scale", x, factor=factor)

    for before, call in itertools.product(calls, calls):
        registry.changed()
        alone = decide(*call)
        registry.changed()
        decide(*before)
        assert decide(*call) == alone


def no_driver():
    raise OSError("no driver")


@pytest.mark.parametrize("probe", [lambda: "no driver", no_driver])
def test_a_backend_that_cannot_run_is_listed_and_passed_over_with_one_warning(probe):
    add_backend("broken", 99, probe=probe)
    register(scale_kernel)
    with pytest.warns(phi.PluginWarning, match="acme serves scale because broken cannot run here: .*no driver") as seen:
        assert server() == server(factor=2) == "acme"
    assert len(seen) == 1
    assert len(phi.kernels(backend="broken")) == 1


@pytest.mark.parametrize("op", ["scale", "mode"])
@pytest.mark.parametrize(("place", "cause"), [("cpu", "no driver"), ("npu", "unknown place 'npu'")])
def test_asking_for_a_backend_that_cannot_run_gives_the_cause(op, place, cause):
    add_backend("broken", place=place, probe=no_driver)
    with phi.options(backends=["broken"]), pytest.raises(phi.BackendUnavailableError, match=cause):
        server(op)


def test_a_probe_is_asked_once():
    asked = []
    add_backend("probed", probe=lambda: asked.append(1))
    assert server() == server(factor=2) == "probed"
    assert asked == [1]


def test_explain_runs_nothing_and_reads_well():
    add_backend("low")
    register(lambda ctx, x, *, factor: pytest.fail("it ran"))
    explanation = phi.explain("scale", np.ones(4, np.float32)[::2])
    lines = [" ".join(line.split()) for line in str(explanation).splitlines()]
    assert lines[0] == "scale for (cpu, dense, float32) runs on acme"
    assert lines[1].startswith("acme wins with ")
    assert "low has priority 0, below acme's 20" in lines
    assert lines[-1] == "Converts x: memory strided -> contiguous"


def test_explain_answers_with_the_errors_own_text_when_nothing_wins():
    explanation = phi.explain("scale", X)
    with pytest.raises(phi.KernelNotFoundError) as caught:
        server()
    assert (explanation.kernel, str(explanation)) == (None, str(caught.value))
