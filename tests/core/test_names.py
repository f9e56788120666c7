import numpy as np
import pytest
from core.mocks import X, register

import phikernels as phi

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


def test_no_built_in_op_gives_up_its_name():
    for name in ("relu", "concat", "segment_reduce_grad"):
        with pytest.raises(phi.InvalidArgumentError, match=f"put yours in a namespace, as in 'acme.{name}'"):
            phi.define_op(name)(lambda x: x)
    assert phi.ops.phi.relu(np.float32(-1)).numpy() == 0
