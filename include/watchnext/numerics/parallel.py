"""Spread array work over the cores. Kernels and NumPy release the interpreter lock, so threads are enough."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

from watchnext.numerics.threads import get_cpu_count as get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

_local = threading.local()


def use_one_blas_thread() -> None:
    """More would oversubscribe the cores, and change the order of sums with the core count. The limit is never
    restored, since another thread may still rely on it."""
    import scipy.linalg  # noqa: F401  # it brings a BLAS of its own, and a limit reaches only those that are loaded

    threadpool_limits(1, "blas")


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """A nested call shares its caller's threads."""
    if not hasattr(_local, "thread_budget"):
        use_one_blas_thread()
    items, budget = list(items), getattr(_local, "thread_budget", None) or get_cpu_count()
    thread_count = min(budget, len(items))
    if thread_count <= 1:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count, initializer=_set_budget, initargs=(budget // thread_count,)) as pool:
        return list(pool.map(function, items))


def _set_budget(thread_count: int) -> None:
    _local.thread_budget = thread_count
