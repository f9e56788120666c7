"""torch's private functions still do what `aten` relies on. Those of the device are checked in on_device.py."""

import pytest
import torch

from phikernels.torch import internals

aten = torch.ops.aten


def test_operators_are_listed_with_their_schemas_and_kernels():
    found = internals.aten_overloads()
    assert (found["aten.tanh"], found["aten.add.Tensor"]) == (aten.tanh.default, aten.add.Tensor)
    assert str(internals.schema_of(aten.tanh.default)) == "aten::tanh(Tensor self) -> Tensor"
    assert [internals.has_kernel(aten.linear.default, key) for key in ("CompositeImplicitAutograd", "CPU")] == [1, 0]
    assert internals.kernel_of(aten.add.Tensor, "CPU")(torch.ones(()), 2) == 3
    assert (internals.takes_numbers(aten.add.Tensor), internals.takes_numbers(aten.atan2.default)) == (True, False)
    assert internals.decomposition_of(aten.silu.default)(torch.zeros(())) == 0


def test_keys_can_be_turned_on_and_off():
    x = torch.ones(1, requires_grad=True)
    with internals.without_keys(internals.key_set("AutogradFunctionality")):
        assert not (x + 1).requires_grad
    with internals.with_key("Functionalize"):
        assert torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.Functionalize)
    assert internals.has_fallback("BackendSelect")
    assert not internals.has_fallback("XLA")


def test_a_backward_pass_has_its_callers_context_and_the_number_of_its_node():
    seen, x = [], torch.ones(1, requires_grad=True)
    number = internals.next_node_number()
    y = x * 2
    y.grad_fn.register_prehook(lambda _: seen.extend([internals.backward_context(), internals.running_node_number()]))
    y.backward()
    assert (seen[0] is not None, seen[1]) == (True, number)
    assert (internals.backward_context(), internals.running_node_number()) == (None, None)


def test_promotion_takes_several_operands():
    assert internals.common_dtype(torch.ones(2).int(), torch.ones(()).half(), 2.0) == torch.float16


def test_lazy_flags_are_copied():
    z = torch.tensor([1j])
    assert internals.with_lazy_flags(z.clone(), z.conj()).tolist() == [-1j]


def test_printing_can_be_redirected(monkeypatch):
    monkeypatch.setattr(torch._tensor_str, "_tensor_str", torch._tensor_str._tensor_str)
    internals.print_through(torch.neg)
    assert repr(torch.tensor([1])) == "tensor([-1])"


@pytest.mark.filterwarnings("ignore")
def test_importing_the_opinfos_leaves_torchs_flags_free():
    assert "tanh" in {each.name for each in internals.op_infos()}
    torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled
