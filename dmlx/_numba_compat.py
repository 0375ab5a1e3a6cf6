"""Every use that dmlx makes of Numba's private names. They place the cache, and skip work that kernels do not need.

By itself, Numba optimises every function that a kernel calls and generates its machine code. It then links the function
into its caller and does both again, at every level of calls. Here only the kernel itself gets that treatment, which
halves the time to compile it. ``tests/test_jit.py`` checks each of these changes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba.core import caching, codegen, errors, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

# How the names of symbols start
_PYTHON_WRAPPER = "_ZN7cpython"
_ENVIRONMENT = "_ZN08NumbaEnv"


def cache_in(dispatcher: Any, folder: Path | None) -> None:
    """Keep the dispatcher's machine code in `folder`, whose name must change whenever the code does, or nowhere."""
    if folder is None:
        dispatcher._cache = caching.NullCache()
        return
    stamp = folder.name

    class Locator(caching._CacheLocator):
        """Numba's own locators go by the time of the kernel's file, and so miss changes to its helpers."""

        @classmethod
        def from_function(cls, function: Callable, file: str) -> "Locator":
            return cls()

        def get_cache_path(self) -> str:
            return str(folder)

        def get_source_stamp(self) -> str:
            return stamp

        def get_disambiguator(self) -> str:
            return "kernel"

    class Storage(caching.CompileResultCacheImpl):
        _locator_classes = (Locator,)

    class Cache(caching.FunctionCache):
        _impl_class = Storage

        def load_overload(self, signature: Any, target_context: Any) -> Any:
            """Load a kernel without first importing all that Numba can compile, which takes a third of a second."""
            return self._load_overload(signature, target_context)

    dispatcher._cache = Cache(dispatcher.py_func)


def convert_arguments(
    dispatcher: Any, convert: Callable[[Sequence[Any]], list[Any]], needs_copy: Callable[[Sequence[Any]], bool]
) -> Any:
    """Make a dispatcher compile only for converted arguments, and return it.

    Unless it `needs_copy`, `convert` changes only types, such as by making arrays read-only. The same machine code is
    then entered under the types that were given, so that later calls convert nothing.
    """
    compile_for = dispatcher._compile_for_args
    entered: dict[tuple[int, ...], object] = {}

    def type_codes(args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(dispatcher.typeof_pyval(arg)._code for arg in args)

    def function_for(*args: Any) -> Callable[..., Any]:
        """Numba calls this for types that it has no entry for, and then calls the result with the same arguments."""
        if needs_copy(args):
            return lambda *args: dispatcher(*convert(args))
        converted = convert(args)
        entry_point = compile_for(*converted)
        given = type_codes(args)
        claim = object()  # a second entry for the same types, from another thread, would make calls ambiguous
        if given != type_codes(converted) and entered.setdefault(given, claim) is claim:
            dispatcher._insert(list(given), entry_point, False)
        return entry_point

    dispatcher._compile_for_args = function_for
    return dispatcher


def share_among_constants(dispatcher: Any) -> Any:
    """Make a helper compile once for all integer or boolean constants that it is called with, and return it.

    Numba would compile it for each constant, and for the first value of each variable. Inlining folds them in anyway.
    """
    template_for = dispatcher.get_call_template

    def general_template_for(args: tuple, keywords: dict) -> Any:
        general = tuple(
            types.unliteral(kind) if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral) else kind
            for kind in args
        )
        if general != tuple(args):
            try:
                return template_for(general, keywords)
            except errors.NumbaError:
                pass  # It needs the constant, as to index a tuple of mixed types.
        return template_for(args, keywords)

    dispatcher.get_call_template = general_template_for
    return dispatcher


@contextmanager
def generating_only_kernels(dispatcher: Any) -> Iterator[None]:
    """Generate machine code only for functions that Python can call. No other thread can use Numba meanwhile."""
    generator = dispatcher.targetctx.codegen()
    with global_compiler_lock:
        rtsys.initialize(dispatcher.targetctx)  # Numba's runtime needs machine code, though Python does not call it
        usual_class = generator._library_class
        generator._library_class = _Library
        try:
            yield
        finally:
            generator._library_class = usual_class


class _Library(codegen.JITCodeLibrary):
    """The code of one function. Unless Python can call it, it stays LLVM's intermediate code, for callers to link."""

    _is_only_linked = False

    def add_ir_module(self, module: ir.Module) -> None:
        super().add_ir_module(module)
        self._is_only_linked = not any(
            function.name.startswith(_PYTHON_WRAPPER) for function in self._final_module.functions
        )

    def _optimize_final_module(self) -> None:
        if not self._is_only_linked:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._is_only_linked:
            self._finalize_dynamic_globals()
            self._define_environments()
            self._finalized = True
        else:
            super()._finalize_final_module()

    def _define_environments(self) -> None:
        """Give an address to the variables in which Numba stores each function's Python objects."""
        engine = self._codegen._engine
        module = self._codegen._create_empty_module("environments")
        pointer = ir.IntType(8).as_pointer()
        for variable in self._final_module.global_variables:
            if variable.name.startswith(_ENVIRONMENT) and not engine.is_symbol_defined(variable.name):
                environment = ir.GlobalVariable(module, pointer, variable.name)
                environment.linkage = "common"
                environment.initializer = pointer(None)
        engine.add_module(binding.parse_assembly(str(module)))
        engine.finalize_object()
