"""Programs are written against these names, so a change here is a promise broken or a promise made."""

import inspect
import pickle
import pkgutil
from pathlib import Path

import pytest
from core.mocks import run_python

import phikernels as phi
from phikernels import opdefs, testing
from phikernels.dispatcher.explanations import Explanation, Rejection
from phikernels.dispatcher.tracing import TraceRecord
from phikernels.dispatcher.transforms import Transform
from phikernels.registry import hooks

HERE = Path(__file__).parent


def bare_signature(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def describe(name, value):
    if inspect.isfunction(value):
        yield name + bare_signature(value)
    elif not inspect.isclass(value):
        yield name
    elif issubclass(value, BaseException):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    else:
        yield name + (bare_signature(value) if value in (phi.Arg, phi.Backend, phi.Meta, phi.Rulebook) else "")
        for member in sorted({*vars(value), *getattr(value, "__dataclass_fields__", ())}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))


def interface():
    for name in sorted(phi.__all__):
        yield from describe(name, getattr(phi, name))
    for name in dir(phi.ops):
        if (op := getattr(phi.ops, name)).__module__.startswith(opdefs.__name__):
            yield from describe(f"ops.{name}", op)
    for name in dir(hooks):
        if name.startswith("phikernels_"):
            yield from describe(f"hook {name}", getattr(hooks, name))
    for name in sorted(testing.__all__):
        yield from describe(f"testing.{name}", getattr(testing, name))
    # Programs get these from `explain`, `trace` and `checks`, and never name their classes.
    check = testing.checks("reference", "relu")[0]
    for returned in (Explanation, Rejection, Transform, TraceRecord, type(check), type(check.run())):
        yield from describe(f"returned {returned.__name__}", returned)


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(interface()) == (HERE / "public-interface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", [name for name in phi.__all__ if isinstance(getattr(phi, name), type)])
def test_a_pickle_names_a_public_class_by_a_public_module(name):
    assert getattr(phi, name).__module__ in ("phikernels", "phikernels.errors")


def test_no_module_shares_its_name_with_a_public_function():
    assert {module.name for module in pkgutil.iter_modules(phi.__path__)} & set(phi.__all__) == {"ops"}


@pytest.mark.parametrize("name", [name for name in phi.__all__ if name.endswith("Error")])
def test_every_error_is_a_phi_error_that_can_cross_to_another_process(name):
    error = pickle.loads(pickle.dumps(getattr(phi, name)("the cause")))
    assert isinstance(error, phi.PhiError) and str(error) == "the cause"


def test_importing_building_and_inferring_load_no_backend_or_heavy_library():
    source = """
        import sys, phikernels as phi
        phi.infer("mode", phi.tensor([1.0]))
        heavy = ("numba", "cupy", "torch", "phikernels_", "click", "rich")
        print([name for name in sys.modules if name.startswith(heavy)])
    """
    assert run_python(source) == "[]"
