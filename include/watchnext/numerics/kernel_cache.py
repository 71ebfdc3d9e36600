"""An on-disk cache for compiled kernels, keyed by everything that is compiled into them.

numba's own key covers only the file that defines a kernel, so a caller would keep the machine code of a callee or
the value of a constant that has changed in another file.
"""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

_CONSTANT_TYPES = (bool, int, float, complex, str, bytes, tuple, np.generic)


class _DependencyAwareCache(FunctionCache):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        # Computed at the first call, because a callee may be defined after its caller.
        dependencies = "\n".join(_describe_dependencies(self._dispatcher, set()))
        return *super()._index_key(signature, codegen), hashlib.sha256(dependencies.encode()).hexdigest()

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):  # on a full disk, the next process compiles the kernel again
            super().save_overload(signature, data)


def enable_cache(dispatcher: Any) -> None:
    """Without a writable cache directory, for which numba raises RuntimeError, each process compiles the kernel."""
    with suppress(RuntimeError):
        dispatcher._cache = _DependencyAwareCache(dispatcher)


def _describe_dependencies(value: Any, visited_ids: set[int]) -> Iterator[str]:
    if isinstance(value, _CONSTANT_TYPES):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, _Intrinsic):
        yield _hash_file(inspect.getfile(value._defn))
    elif isinstance(value, Dispatcher) and id(value) not in visited_ids:
        visited_ids.add(id(value))
        fastmath = value.targetoptions.get("fastmath")
        yield repr(sorted(fastmath) if isinstance(fastmath, set) else fastmath)
        yield _hash_file(inspect.getfile(value.py_func))
        for referenced in _list_referenced_globals(value.py_func):
            yield from _describe_dependencies(referenced, visited_ids)


def _list_referenced_globals(function: Any) -> list[Any]:
    """The values of `name` and `module.name` in the function's body."""
    names = sorted(set(_iterate_names(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    namespaces = [vars(value) for value in values if isinstance(value, ModuleType)]
    return values + [namespace[name] for namespace in namespaces for name in names if name in namespace]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


@cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
