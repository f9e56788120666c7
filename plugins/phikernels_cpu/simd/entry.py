"""Emits the function through which Python calls a loop.

Numba's own version checks and cleans up after each argument, and is a quarter of all the code to compile. A loop is
only ever called with the types that it was compiled for, so one check is enough.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils


def add_entry(context: Any, library: Any, loop: Any, *_: Any, **__: Any) -> None:
    """Add a function that reads the tuple of arguments, and runs `loop` without the GIL."""
    module, python_object = context.create_module("entry"), context.get_value_type(types.pyobject)
    callee = ir.Function(module, context.call_conv.get_function_type(loop.restype, loop.argtypes), loop.llvm_func_name)
    entry = ir.Function(module, ir.FunctionType(python_object, [python_object] * 3), loop.llvm_cpython_wrapper_name)
    builder = ir.IRBuilder(entry.append_basic_block())
    python = context.get_python_api(builder)

    arguments = _read_each(python, loop.argtypes, entry.args[1])
    with cgutils.if_unlikely(builder, python.c_api_error()):
        builder.ret(python_object(None))
    thread = python.save_thread()
    status, result = context.call_conv.call_function(
        builder, callee, loop.restype, loop.argtypes, arguments, attrs=("noinline",)
    )
    python.restore_thread(thread)
    with cgutils.if_unlikely(builder, status.is_error):
        python.err_set_string("PyExc_RuntimeError", f"the loop {loop.qualname} raised an exception")
        builder.ret(python_object(None))
    builder.ret(python.from_native_return(loop.restype, result, None))
    library.add_ir_module(module)


def _read_each(python: Any, kinds: Any, values: Any) -> list[Any]:
    return [_read(python, kind, python.tuple_getitem(values, position)) for position, kind in enumerate(kinds)]


def _read(python: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return python.context.make_tuple(python.builder, kind, _read_each(python, kind, value))
    if isinstance(kind, types.IntegerLiteral):
        return ir.IntType(64)(kind.literal_value)
    if kind == types.int64:
        return python.long_as_longlong(value)
    if kind == types.float64:
        return python.float_as_double(value)
    return python.to_native_value(kind, value).value
