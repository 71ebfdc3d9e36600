"""The number of threads that numeric work may use. Imports no numeric library until that number is needed."""

from functools import cache

_configured_count: int | None = None


def set_thread_count(count: int | None) -> None:
    """For the whole process. None selects the detected CPU count."""
    global _configured_count
    _configured_count = count


def get_cpu_count() -> int:
    return _configured_count or _detect_cpu_count()


@cache
def _detect_cpu_count() -> int:
    """The lower of the CPU affinity and the cgroup's quota, v1 or v2."""
    import joblib

    return joblib.cpu_count()
