"""Numba's compiler, less the work that does nothing for these loops and only makes the first run slow.

Most of that work serves reference counts, which loops do not have: Numba marks where each variable dies, and then runs
LLVM's optimiser three times to remove the counts again.
"""

import copy
import functools
from typing import Any

from llvmlite import binding
from numba.core import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.untyped_passes import TranslateByteCode

from phikernels_cpu.simd.builtins import REPLACEMENTS
from phikernels_cpu.simd.entry import add_entry

# These handle reference counts, closures, `with`, `raise`, array expressions and literal tuples.
UNUSED_PASSES = {
    "AnnotateTypes",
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
        # Level 3 copies a loop for each value of every flag in it, and unrolling copies its body. Both take long to
        # compile, and over short segments the extra branches mispredict. A strip is already several vectors wide.
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization, tuning.slp_vectorization, tuning.loop_unrolling = True, False, False
        builder = binding.create_pass_builder(self._codegen._tm, tuning)
        builder.getModulePassManager().run(self._final_module, builder)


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


@register_pass(mutates_CFG=False, analysis_only=False)
class _ReplaceBuiltins(FunctionPass):
    _name = "phikernels_replace_builtins"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for value in (assignment.value for assignment in block.find_insts(ir.Assign)):
                if isinstance(value, ir.Global) and value.name in REPLACEMENTS:
                    # Numba refuses another value under a builtin's name.
                    value.name, value.value = f"loop_{value.name}", REPLACEMENTS[value.name]
        return True


class LoopCompiler(Compiler):
    def define_pipelines(self) -> list[Any]:
        # Both contexts are copies, so the user's own Numba functions compile as usual.
        state, typing = self.state, self.state.typingctx
        state.targetctx.create_cpython_wrapper = functools.partial(add_entry, state.targetctx)
        state.targetctx.get_abi_sizeof = functools.cache(state.targetctx.get_abi_sizeof)
        state.typingctx = copy.copy(typing)
        state.typingctx.resolve_function_type = lambda function, arguments, keywords: _signature(
            typing, function, tuple(arguments), tuple(dict(keywords).items())
        )
        library = _HelperLibrary if state.flags.no_cpython_wrapper else _LoopLibrary
        state.library = library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in UNUSED_PASSES]
        pipeline.add_pass_after(_ReplaceBuiltins, TranslateByteCode)
        pipeline.finalize()
        return [pipeline]
