
import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi
from phikernels.registry.tables import registry

pytestmark = pytest.mark.usefixtures("scale")

NORM = """
    def norm(x):
        return x

    @phi.hookimpl
    def phikernels_ops():
        phi.define_op("{0}")(norm)

    @phi.hookimpl
    def phikernels_load_kernels(backend):
        if backend == "reference":
            phi.register_kernel("{0}", backend=backend, dtypes=["float32"])(lambda ctx, x: x.data * {1})
"""


def test_two_plugins_define_one_name_in_their_own_namespaces(add_plugin):
    add_plugin("first", NORM.format("first.rms_norm", 1))
    add_plugin("second", NORM.format("second.rms_norm", 2))
    assert phi.ops.first.rms_norm(X).numpy().tolist() == [1, 2]
    assert phi.dispatch("second.rms_norm", X).numpy().tolist() == [2, 4]
    assert "first" in dir(phi.ops) and dir(phi.ops.first) == ["rms_norm"]
    with pytest.raises(AttributeError, match=r"did you mean first\.rms_norm"):
        _ = phi.ops.first.rms_nrom


@pytest.mark.filterwarnings("error")
def test_a_kernel_waits_for_its_op_and_costs_its_plugin_nothing(add_plugin):
    source = """
        @phi.hookimpl
        def phikernels_load_kernels(backend):
            if backend == "acme":
                for op in ("later", "scale"):
                    phi.register_kernel(op, backend="acme", dtypes=["float32"])(lambda ctx, x: x.data * 7)
    """
    add_plugin("early", source)
    assert phi.ops.scale(X).numpy().tolist() == [7, 14]
    assert phi.kernels("later") == []
    assert phi.define_op("later")(lambda x: x)(X).numpy().tolist() == [7, 14]


def test_a_waiting_kernel_that_does_not_fit_is_dropped_with_a_warning():
    register(lambda ctx, y: None, op="other.later")
    with pytest.warns(phi.PluginWarning, match="y should be x"):
        phi.define_op("other.later")(lambda x: x)
    assert phi.kernels("other.later") == []


@pytest.fixture
def newer():
    """A built-in op, with a gradient, whose name the first release did not have."""
    phi.define_op("newer", grad="newer_grad")(lambda x: x)
    phi.define_op("newer_grad", outputs=("x_grad",))(lambda out_grad: out_grad)
    for name in ("newer", "newer_grad"):
        registry.ops[name].is_built_in = registry.ops[name].gives_way = True
    register(lambda ctx, x: x.data * 10, "reference", op="phi.newer")
    register(lambda ctx, out_grad: out_grad.data * 10, "reference", op="phi.newer_grad")
    return phi.ops.newer


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("taken", ["newer", "newer_grad"])
def test_a_plugin_keeps_a_name_that_we_added_later_and_ours_still_works(newer, add_plugin, taken):
    add_plugin("older", NORM.format(taken, 2))
    assert phi.dispatch(taken, X).numpy().tolist() == [2, 4]
    out, pullback = phi.vjp("phi.newer", X)
    assert out.numpy().tolist() == newer(X).numpy().tolist() == pullback(X)[0].numpy().tolist() == [10, 20]


def test_the_name_returns_to_our_op_if_that_plugin_fails(newer, add_plugin):
    add_plugin("older", NORM.format("newer", "1) + (lambda: 0"))
    with pytest.warns(phi.PluginWarning, match="older failed"):
        phi.kernels()
    assert phi.dispatch("newer", X).numpy().tolist() == [10, 20]


def test_only_ops_of_the_first_release_keep_their_names():
    assert not registry.ops["relu"].gives_way and registry.ops["table_conv"].gives_way
    assert phi.ops.phi.relu(np.float32(-1)).numpy() == 0
