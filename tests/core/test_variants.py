import json

import numpy as np
import pytest
from core.mocks import X, add_backend, mock_scale_kernel, register, run_python, scale_kernel

import phikernels as phi
from phikernels.dispatcher import tuning
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import bind
from phikernels.registry.discovery import find_op

pytestmark = pytest.mark.usefixtures("scale")


def served(op="scale", x=X, **attrs):
    with phi.trace() as calls:
        phi.dispatch(op, x, **attrs)
    kernel = phi.explain(op, x, **attrs).kernel
    assert (calls[-1].key, calls[-1].variant) == (kernel.key, kernel.variant)
    return kernel.label


def test_variants_go_by_priority_then_the_unnamed_one_then_by_name():
    steps = [("z", -1, "acme/z"), ("c", 0, "acme/c"), ("b", 0, "acme/b"), (None, 0, "acme"), ("y", 1, "acme/y")]
    for variant, priority, winner in steps:
        register(scale_kernel, variant=variant, priority=priority)
        assert served() == winner
    assert [kernel.variant for kernel in phi.kernels("scale")] == [None, "b", "c", "y", "z"]
    assert "variant z has priority -1, below acme/y's 1" in str(phi.explain("scale", X))


def test_a_variant_holds_one_function():
    register(scale_kernel, variant="wide")
    with pytest.raises(phi.DuplicateKernelError, match="variant wide"):
        register(lambda ctx, x: None, variant="wide")
    with pytest.raises(phi.InvalidArgumentError, match="variant must be a name with no slash"):
        register(scale_kernel, variant="a/b")


def test_an_overridden_kernel_is_next_in_line():
    register(scale_kernel)
    register(lambda ctx, x: x.data * 0, override=True, supports=lambda x: "too long" if x.shape[0] > 1 else None)
    assert (phi.ops.scale(X[:1]).numpy().tolist(), phi.ops.scale(X).numpy().tolist()) == ([0], [1, 2])


def test_supports_is_asked_once_a_call_and_the_plan_lasts_while_its_answer_does():
    planned, asked, refusal = [], [], [None]
    phi.define_op("counted")(lambda x: planned.append(1) or x)
    register(lambda ctx, x: x.data * 0, op="counted")
    supports = lambda x: asked.append(1) or refusal[0]  # noqa: E731
    register(lambda ctx, x: x.data * 2, op="counted", variant="wide", priority=1, supports=supports)
    results = []
    for refusal[0] in (None, None, "busy", "busy", "still busy", None):
        results.append(phi.ops.counted(X).numpy()[0])
    assert (results, len(asked), len(planned)) == ([2, 2, 0, 0, 0, 2], 6, 1)


def test_prefer_moves_a_backend_or_variant_to_the_front_for_matching_ops_only():
    register(scale_kernel)
    register(scale_kernel, variant="slow", priority=-1)
    add_backend("low")
    with phi.options(prefer={"sca*": "low", "relu": "reference"}):
        assert (served(), served("relu"), phi.explain("mode", X).kernel.label) == ("low", "reference", "cpu")
        assert "runs on low, because the option prefer has 'sca*'" in str(phi.explain("scale", X))
        with phi.options(prefer={"scale": "acme/slow"}):
            assert (served(), served("relu")) == ("acme/slow", "reference")
        with phi.options(backends=["acme"]):
            assert served() == "acme"
    with phi.options(prefer={"*": "low", "scale": "acme/slow"}):
        assert served() == "acme/slow"
    assert served() == "acme"


def test_a_preferred_kernel_that_cannot_serve_passes_the_call_on():
    register(scale_kernel)
    add_backend("low", supports=lambda x: "no")
    for preferred in ("low", "reference"):
        with phi.options(prefer={"scale": preferred}):
            assert served() == "acme"


@pytest.mark.filterwarnings("error")
def test_a_preferred_backend_on_another_place_is_not_a_fallback(device):
    register(scale_kernel)
    register(mock_scale_kernel, "mocked")
    with phi.options(prefer={"scale": "mocked"}):
        assert (served(), phi.ops.scale(X).place) == ("mocked", "cpu")
    with phi.options(prefer={"scale": "acme"}, fallback="error"):
        assert served(x=phi.tensor(X, place="mock")) == "acme"


@pytest.mark.parametrize(
    ("prefer", "message"),
    [
        ({"scale": "acne"}, "did you mean acme"),
        ({"scale": "acme/wide"}, "no variant 'wide'"),
        ("acme", "must map"),
        ({"scael": "acme"}, "did you mean scale"),
    ],
)
def test_a_bad_preference_is_refused(prefer, message):
    with pytest.raises(phi.InvalidArgumentError, match=f"prefer.*{message}"), phi.options(prefer=prefer):
        pass


@pytest.fixture
def twice():
    phi.define_op("twice")(lambda x: x)
    register(lambda ctx, x: phi.ops.scale(x, factor=2), "composite", op="twice")
    register(scale_kernel)


@pytest.mark.filterwarnings("error")
def test_a_composite_kernel_serves_every_place_before_reference_and_fallback(twice, device):
    register(mock_scale_kernel, "mocked")
    register(lambda ctx, x: x.data * 2, "reference", op="twice")
    on_device = phi.tensor(X, place="mock:1")
    device.events.clear()
    out = phi.ops.twice(on_device)
    assert "download" not in device.events
    assert (out.place, out.numpy().tolist(), served("twice")) == ("mock:1", [2, 4], "composite")
    phi.register_backend(phi.Backend("lowest", place="cpu", priority=-5))
    register(lambda ctx, x: x.data * 2, "lowest", op="twice")
    assert (served("twice"), served("twice", on_device)) == ("lowest", "composite")


def test_a_composite_kernel_dispatches_to_the_chosen_backends(twice):
    add_backend("low")
    for chosen, inner in [(["low"], "low"), (["composite"], "acme")]:
        with phi.options(backends=chosen), phi.trace() as calls:
            phi.ops.twice(X)
        assert [call.key.backend for call in calls] == [inner, "composite"]


def rows(count, width=4, dtype="float32"):
    return np.ones((count, width), dtype)


def choose(path, op, tensors, attrs, backend, variant=None):
    definition = find_op(op)
    profile = tuning.Profile.of(analyse(definition, *bind(definition, tensors, attrs)))
    path.write_text(tuning.as_text([tuning.Choice(profile, backend, variant)]))
    return path


def test_a_tuned_choice_holds_for_like_calls_and_yields_to_prefer(tmp_path):
    for variant in (None, "wide"):
        register(scale_kernel, variant=variant, dtypes=["float32", "float64"])
    with phi.options(tuned=choose(tmp_path / "k.json", "scale", [rows(1000)], {"factor": 2}, "acme", "wide")):
        assert {served(x=rows(count), factor=2) for count in (700, 1000, 1400)} == {"acme/wide"}
        assert "because it is tuned in" in str(phi.explain("scale", rows(1000), factor=2))
        others = (rows(10), rows(100_000), rows(1000, 5), rows(1000, dtype="float64"))
        assert {served(x=x, factor=2) for x in others} | {served(x=rows(1000), factor=3)} == {"acme"}
        add_backend("low")
        with phi.options(prefer={"scale": "low"}):
            assert served(x=rows(1000), factor=2) == "low"


def test_a_tuned_choice_holds_when_a_size_attribute_follows_the_data(tmp_path):
    def graph(nodes):
        return rows(nodes), np.arange(nodes), np.arange(nodes)

    with phi.options(tuned=choose(tmp_path / "k.json", "graph_send_recv", graph(1000), {}, "reference")):
        assert phi.explain("graph_send_recv", *graph(1100)).kernel.label == "reference"


@pytest.mark.parametrize("absent", [("gone", None), ("acme", "gone")])
def test_a_tuned_choice_of_an_absent_kernel_is_passed_over_with_one_warning(tmp_path, absent):
    register(scale_kernel)
    path = choose(tmp_path / "k.json", "scale", [rows(100)], {}, *absent)
    with phi.options(tuned=path), pytest.warns(phi.PluginWarning, match="gone for scale.*passed over") as seen:
        assert served(x=rows(100)) == served(x=rows(101)) == "acme"
    assert len(seen) == 1


def test_the_environment_names_a_tuned_file(tmp_path):
    path = choose(tmp_path / "k.json", "relu", [[1.0]], {}, "reference")
    source = "import phikernels as phi; print(phi.explain('relu', [1.0]).kernel.label)"
    assert run_python(source, PHIKERNELS_TUNED=str(path)) == "reference"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), ("{", "Expecting"), ("[]", "version"), (json.dumps({"version": 3}), "version 3")],
)
def test_an_unusable_tuned_file_is_refused_with_the_cause(tmp_path, content, message):
    path = tmp_path / "k.json"
    if content:
        path.write_text(content)
    with pytest.raises(phi.InvalidArgumentError, match=f"tuned: .*k.json.*{message}"), phi.options(tuned=path):
        pass


def test_a_kernel_that_does_not_name_an_implied_attribute_serves_only_that_value_and_may_pass_it_on():
    seen = []
    phi.define_op("shared", implied={"ties": "all"})(lambda x, *, ties="split": x)
    register(lambda ctx, x, **attrs: seen.append(attrs) or x.data.copy(), op="shared")
    phi.ops.shared(X, ties="all")
    assert seen == [{"ties": "all"}]
    with pytest.raises(phi.KernelNotFoundError, match="cannot honour ties='split'"):
        phi.ops.shared(X)


def test_a_kernel_that_is_not_deterministic_says_so_and_is_passed_over_on_request():
    register(scale_kernel)
    register(scale_kernel, variant="atomics", priority=1, deterministic=False)
    assert served() == "acme/atomics" and "which is not deterministic" in str(phi.explain("scale", X))
    with phi.options(deterministic=True):
        assert served() == "acme"
