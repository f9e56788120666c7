"""Compares a call's result with reference's, within the error that rounding can cause in that call."""

from ops.support import on_reference

import phikernels as phi
from phikernels.core import lists
from phikernels.dispatcher.calls import as_tuple
from phikernels.registry.discovery import find_op
from phikernels.tensors.comparison import disagreement, is_inexact


def assert_agrees_with_reference(outputs, call):
    """A sum that cancels keeps the rounding of its terms, so the bound depends on the inputs as well as the result."""
    names = find_op(call.op).outputs

    def by_label(results):
        return {label: each for _, label, each in lists.labelled(names, as_tuple(results))}

    def on_changed_inputs(change):
        def changed(value):
            return change(tensor) if is_inexact((tensor := phi.tensor(value)).dtype) else value

        with on_reference():
            return by_label(call.map_tensors(changed).run())

    with on_reference():
        expected = by_label(call.run())
    assert by_label(outputs).keys() == expected.keys()
    problem = disagreement(by_label(outputs), expected, {}, on_changed_inputs)
    assert problem is None, problem
