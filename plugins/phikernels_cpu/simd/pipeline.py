"""Numba's compiler, less the work that does nothing for these loops and only makes the first run slow.

Most of that work serves reference counts, which loops do not have: Numba marks where each variable dies, and then runs
LLVM's optimiser three times to remove the counts again.
"""

import copy
import functools
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from phikernels_cpu.simd.entry import add_entry

# These handle reference counts, closures, `with`, `raise`, array expressions and literal tuples.
UNUSED_PASSES = {
    "FindLiterallyCalls",
    "InlineClosureLikes",
    "InlineInlinables",
    "InlineOverloads",
    "IRLegalization",
    "LiteralPropagationSubPipelinePass",
    "LiteralUnroll",
    "MakeFunctionToJitFunction",
    "NopythonRewrites",
    "RewriteDynamicRaises",
    "WithLifting",
}


class _LoopLibrary(JITCodeLibrary):
    """Optimises once, after the helpers are linked in."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_LoopLibrary):
    """Keeps a helper's LLVM code for the loops that inline it, and makes no machine code of it."""

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._shared_module = self._get_module_for_linking().clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"


@functools.lru_cache(maxsize=4096)
def _signature(typing: Any, function: Any, arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    """Type a call. For each `a + b`, Numba would search all its definitions of `+` again."""
    return typing.resolve_function_type(function, arguments, dict(keywords))


class LoopCompiler(Compiler):
    def define_pipelines(self) -> list[Any]:
        # Both contexts are copies, so the user's own Numba functions compile as usual.
        state, typing = self.state, self.state.typingctx
        state.targetctx.create_cpython_wrapper = functools.partial(add_entry, state.targetctx)
        state.typingctx = copy.copy(typing)
        state.typingctx.resolve_function_type = lambda function, arguments, keywords: _signature(
            typing, function, tuple(arguments), tuple(dict(keywords).items())
        )
        library = _HelperLibrary if state.flags.no_cpython_wrapper else _LoopLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in UNUSED_PASSES]
        return [pipeline]
