"""Finds out whether a layer would show its gathered rows to code that we cannot follow.

`Messages` have no memory until one of torch's operators needs it. A C++ extension, a custom autograd Function, a
checkpoint or a transform may not ask first. So a layer gets them only if its source passes them to nothing.
"""

import ast
import inspect
import textwrap
from types import CodeType
from typing import Any

from phikernels.core.caches import cache
from phikernels.torch import internals

GATHERED = ("_i", "_j")
HOOKS = ("message_forward_pre", "message_forward", "aggregate_forward_pre", "aggregate_forward", "edge_update_forward")
# These hand their operands only to the tensor's own methods. A Return leads to PyG's aggregation.
HARMLESS = (ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Return)


def exposes_messages(layer: Any) -> bool:
    if layer.explain or any(getattr(layer, f"_{name}_hooks") for name in HOOKS):
        return True
    aggregators = () if layer.aggr_module is None else layer.aggr_module.modules()
    if not _is_known(layer.aggregate) or any(internals.has_hooks(each) or not _is_known(each) for each in aggregators):
        return True
    gathered = frozenset(name for name in (*layer._user_args, *layer._edge_user_args) if name.endswith(GATHERED))
    for method in (layer.update, layer.edge_update):
        if not _is_known(method) and not gathered.isdisjoint(inspect.signature(method).parameters):
            return True
    # A layer may do the work of `propagate` itself.
    if not _is_known(layer.propagate) and "_collect" in layer.propagate.__code__.co_names:
        return True
    return not inspect.ismethod(layer.message) or _passes_on(getattr(layer.message, "__code__", None), gathered)


def _is_known(code: Any) -> bool:
    """Say whether a method or a module is PyG's or torch's own."""
    return getattr(code, "__module__", "").startswith(("torch_geometric.", "torch.nn."))


@cache(256)
def _passes_on(code: CodeType | None, gathered: frozenset[str]) -> bool:
    """Say whether a function may give one of these arguments, or its product with a weight, to other code."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return True
    # A decorator's wrapper takes the arguments under other names.
    if not isinstance(function, ast.FunctionDef) or function.args.vararg or function.args.kwarg:
        return True
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    reads = [node for node in parents if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    names = list(gathered)
    for name in names:
        # An inner function that reads it may run under a transform.
        if code and name in code.co_cellvars:
            return True
        for user in (_user_of(read, parents) for read in reads if read.id == name):
            if isinstance(user, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
                for target in user.targets if isinstance(user, ast.Assign) else [user.target]:
                    if not isinstance(target, ast.Name):
                        return True
                    names += [] if target.id in names else [target.id]
            elif not (isinstance(user, HARMLESS) or _is_concatenated(user, parents[user])):
                return True
    return False


def _user_of(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    """Return the first node around this one whose value is neither this value nor a product of it."""
    match parent := parents[node]:
        case ast.IfExp() | ast.BinOp(op=ast.Mult()) | ast.Attribute(attr="mul"):
            return _user_of(parent, parents)
        case ast.Call(callee) if callee is node or ast.unparse(callee) == "torch.mul":
            return _user_of(parent, parents)
    return parent


def _is_concatenated(node: ast.AST, parent: ast.AST) -> bool:
    is_members = isinstance(node, (ast.List, ast.Tuple))
    return is_members and isinstance(parent, ast.Call) and ast.unparse(parent.func) == "torch.cat"
