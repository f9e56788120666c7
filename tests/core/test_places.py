import warnings

import numpy as np
import pytest
from core.mocks import X, add_backend, mock_scale_kernel, register, scale_kernel, server
from ops.support import K3, flat, line

import phikernels as phi

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error::phikernels.FallbackWarning")]


def on_device(data=X, place="mock:1"):
    return phi.tensor(data, place=place)


def test_a_call_runs_where_its_inputs_are():
    register(scale_kernel)
    register(mock_scale_kernel, "mocked")
    out = phi.ops.scale(on_device().data, factor=2)
    assert (out.place, flat(out)) == ("mock:1", [2, 4])
    assert (server(x=on_device()), server(x=X)) == ("mocked", "acme")


def test_a_device_backend_never_takes_a_host_call_unasked():
    add_backend("eager", 99, place="mock")
    with pytest.raises(phi.KernelNotFoundError, match="runs on mock, not on cpu"):
        server()


def test_a_kernel_runs_inside_its_device_and_gets_that_devices_context(device):
    def kernel(ctx, x, *, factor):
        device.events.append((ctx.place, ctx.stream, ctx.empty(3, "int8").device))
        return ctx.zeros(x.shape, x.dtype)

    register(kernel, "mocked")
    x = on_device()
    device.events.clear()
    assert flat(phi.ops.scale(x)) == [0, 0]
    assert device.events[:4] == ["enter 1", ("mock:1", "stream 1", 1), "upload", "leave 1"]


def test_host_inputs_join_the_device_unless_the_kernel_wants_them_on_the_host():
    def kernel(ctx, x, y):
        places.append((x.place, y.place))
        return ctx.zeros(x.shape, x.dtype)

    places = []
    register(kernel, "mocked", op="add")
    phi.ops.add(X, on_device())
    register(kernel, "mocked", op="add", inputs={"y": phi.Arg(place="cpu")})
    phi.ops.add(X, on_device())
    assert places == [("mock:1", "mock:1"), ("mock:1", "cpu")]


def test_two_devices_are_an_error():
    with pytest.raises(phi.InvalidArgumentError, match="add: x is on mock:0 and y is on mock:1"):
        phi.ops.add(on_device(place="mock:0"), on_device())


def test_a_fallback_warns_once_for_each_key_and_answers_on_the_device():
    register(scale_kernel, dtypes=["float32", "float64"])
    with pytest.warns(phi.FallbackWarning) as seen, phi.trace() as calls:
        outputs = [phi.ops.scale(on_device(x), factor=2) for x in (X, X[:1], X.astype("float64"))]
    assert [(out.place, flat(out)) for out in outputs] == [("mock:1", [2, 4]), ("mock:1", [2]), ("mock:1", [2, 4])]
    assert [call.fallback for call in calls] == [True] * 3
    assert [warning.filename for warning in seen] == [__file__] * 2
    assert "scale has no kernel for (mock:1, dense, float32)" in str(seen[0].message)


def test_a_fallback_warning_made_an_error_stops_every_call():
    register(scale_kernel)
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(phi.FallbackWarning):
            server(x=on_device())


def test_a_fallback_can_be_silent_or_turned_off():
    register(scale_kernel)
    register(mock_scale_kernel, "mocked", dtypes=["float64"])
    with phi.options(fallback="allow"):
        assert server(x=on_device()) == "acme"
    with phi.options(fallback="error"):
        assert server(x=X) == "acme"
        with pytest.raises(phi.KernelNotFoundError, match=r"(?s)takes float64.*fallback is off.*fallback='allow'"):
            server(x=on_device())


@pytest.mark.parametrize(("backend", "place"), [("mocked", "cpu"), ("acme", "mock:1"), ("mocked", "mock:1")])
def test_a_chosen_backend_on_another_place_is_no_fallback(backend, place):
    register(scale_kernel)
    register(mock_scale_kernel, "mocked")
    with phi.options(backends=[backend], fallback="error"), phi.trace() as calls:
        out = phi.ops.scale(on_device(place=place), factor=2)
    assert (out.place, flat(out), calls[0].key.backend, calls[0].fallback) == (place, [2, 4], backend, False)


def test_sparse_results_and_rulebooks_come_back_to_the_device_and_keep_their_sites():
    x = line(3, {0: 1, 1: 2}).to("mock")
    with phi.options(backends=["reference"]):
        (out, rulebook), pullback = phi.vjp("sparse_conv3d", x, K3, subm=True)
    gradients = pullback(np.float32([[1], [0]]))
    assert {each.place for each in (out, out.indices, rulebook, *gradients)} == {"mock:0"}
    assert (flat(out), flat(gradients[0]), rulebook.numpy().shape) == ([210, 21], [10, 100], (3, 4))
    assert out.indices is x.indices


def test_an_index_on_a_device_is_checked_too():
    with phi.options(fallback="allow"), pytest.raises(phi.OutOfRangeError, match=r"src_index\[0\] is 2"):
        phi.ops.graph_send_recv(X, on_device([2]), [0])


def test_only_a_traced_call_waits_for_its_device(device):
    register(mock_scale_kernel, "mocked")
    phi.ops.scale(on_device())
    assert "synchronize 1" not in device.events
    server(x=on_device())
    assert device.events[-1] == "synchronize 1"


def test_a_device_that_does_not_exist_is_refused(device, monkeypatch):
    monkeypatch.setattr(device, "device_names", lambda: ["first", "second"])
    assert phi.tensor(X, place="mock:1").place == "mock:1"
    with pytest.raises(phi.InvalidArgumentError, match="'mock:99' does not exist: the last one is mock:1"):
        phi.tensor(X, place="mock:99")


def test_a_device_number_that_its_plugin_ignores_is_refused(device, monkeypatch):
    monkeypatch.setattr(device, "device_of", lambda array: 0)
    with pytest.raises(phi.InvalidArgumentError, match="mock:99 does not exist"):
        phi.tensor(X, place="mock:99")
