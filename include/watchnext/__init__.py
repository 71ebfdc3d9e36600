import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from watchnext.api import Feed, Model, open_feed

__all__ = ["Feed", "Model", "open_feed"]

# OpenMP reads this when it loads. Left spinning, its idle threads make concurrent days many times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that `import watchnext` loads no dependency."""
    if name in __all__:
        from watchnext import api

        return getattr(api, name)
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
