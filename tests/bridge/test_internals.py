"""torch's private functions still do what the bridge relies on."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from bridge.support import RecordOps, deterministic
from torch.autograd import forward_ad

import phikernels as phi
import phikernels.torch as pt
from phikernels.torch import internals
from phikernels.torch.memory import crossing

pytestmark = [pytest.mark.usefixtures("host_only"), pytest.mark.filterwarnings("ignore:.*torch.jit.")]


def test_no_other_file_uses_them():
    """`torch._check` is documented, despite its name."""
    for path in Path(pt.__file__).parents[1].rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        code = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.ImportFrom | ast.Import)]
        private = [
            text for text in code if re.match(r"(from |import )?torch(\.\w+)*(\.| import .*\b)_(?!_|check)", text)
        ]
        assert path.name == "internals.py" or not private, path


def inside(context):
    def run(function):
        with context():
            function(torch.ones(1))

    return run


WATCHERS = {
    "is_any_autocast_enabled": inside(lambda: torch.autocast("cpu")),
    "is_deterministic": inside(deterministic),
    "are_transforms_active": lambda function: torch.vmap(function)(torch.ones(1)),
    "is_jit_tracing": lambda function: torch.jit.trace(function, torch.ones(1), check_trace=False),
}


@pytest.mark.parametrize("name", WATCHERS)
def test_a_state_is_seen_only_while_it_holds(name):
    seen = []

    def look(x):
        seen.append(getattr(internals, name)())
        return x

    WATCHERS[name](look)
    look(None)
    assert seen == [True, False]


def test_watchers_are_seen_only_while_they_watch():
    seen = []

    class Looks(torch.nn.Module):
        def forward(self, x):
            seen.append(internals.watchers())
            return x

    for run in (inside(RecordOps), WATCHERS["is_jit_tracing"], inside(forward_ad.dual_level), lambda look: look(None)):
        run(Looks().forward)
    torch.export.export(Looks(), (torch.ones(1),))
    assert seen == [(True, False), (True, False), (False, True), (False, False), (True, False)]


def test_the_precision_of_matrix_products_is_the_public_one():
    assert internals.matmul_precision() == torch.backends.cuda.matmul.fp32_precision


def test_the_version_is_among_what_compiled_graphs_are_cached_by():
    assert phi.__version__ in str(internals.inductor_config.save_config_portable())


def test_a_capsule_shares_writable_memory_and_leaves_the_storage_resizable():
    x = torch.zeros(2, 3, requires_grad=True)
    shared = crossing.to_phi(x.T, "x").data
    shared[2, 0] = 1
    assert x[0, 2] == 1 and isinstance(shared, np.ndarray) and x.untyped_storage().resizable()


def test_a_tensor_that_outlived_a_transform_is_unwrapped():
    leaked = []
    torch.func.grad(lambda x: leaked.append(x + 1) or x)(torch.ones(()))
    assert internals.is_transformed(leaked[0]) and not internals.is_transformed(internals.unwrap_if_dead(leaked[0]))
    with torch.no_grad():
        assert pt.relu(leaked[0]) == 2


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seen):
        ctx.seen = seen
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.seen.append(internals.is_batched_gradient(grad))
        return grad * 2, None

    @staticmethod
    def jvp(ctx, tangent, _):
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        ctx.seen.append(forward_ad.unpack_dual(dual * 2).tangent)
        with internals.forward_mode_enabled():
            dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
            ctx.seen.append(forward_ad.unpack_dual(dual * 2).tangent)
        return tangent * 2


def test_plain_apply_records_a_backward_in_which_batched_gradients_are_seen():
    x, seen = torch.ones(1, requires_grad=True), []
    out = internals.plain_apply(Double)(x, seen)
    assert torch.autograd.grad(out, x, retain_graph=True)[0] == 2
    torch.autograd.grad(out, x, torch.ones(3, 1), is_grads_batched=True)
    assert seen == [False, True]


def test_forward_mode_can_be_turned_on_inside_jvp():
    seen = []
    with forward_ad.dual_level():
        Double.apply(forward_ad.make_dual(torch.ones(1), torch.ones(1)), seen)
    assert seen == [None, 2]


def test_torch_compile_leaves_alone_what_a_marked_function_calls():
    def asks(x):
        return x + torch.compiler.is_dynamo_compiling()

    def skipped(marked):
        return torch.compiler.disable(lambda x: marked(x), recursive=False)

    for inner, expected in ((internals.never_compiled(lambda x: asks(x)), 0), (lambda x: asks(x), 1)):
        torch.compiler.reset()
        assert torch.compile(lambda x, inner=inner: skipped(inner)(x), backend="eager")(torch.zeros(())) == expected


def test_nothing_is_recorded_below_autograd():
    x = torch.ones(1, requires_grad=True)
    with internals.below_autograd():
        assert not (x * 2).requires_grad


def test_an_op_can_be_defined_again_once_its_library_is_unregistered():
    for schema in ("twice(Tensor x) -> Tensor", "twice(int x) -> int"):
        library = torch.library.Library("phikernels_test", "FRAGMENT")
        library.define(schema)
        assert str(torch.ops.phikernels_test.twice.default._schema).endswith(schema)
        internals.unregister(library)


def negated(x):
    raise AssertionError("TorchScript calls the operator instead")


def test_torchscript_compiles_a_registered_function_as_its_operator():
    internals.register_script_builtin(negated, "aten::neg")

    def function(x: torch.Tensor):
        return negated(x)

    assert torch.jit.script(function)(torch.ones(1)) == -1


def test_a_wrapper_subclass_can_be_given_memory_and_is_then_ordinary():
    class Refuses(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *arguments, **keywords: pytest.fail("asked"))

    tensor = internals.make_wrapper_subclass(Refuses, (2,))
    with internals.without_torch_function(), internals.without_torch_dispatch():
        tensor.data = torch.ones(2)
        assert (tensor + 1).tolist() == [2, 2]
