"""The Python API for notebooks. `watchnext.open_feed` is its entry point; see docs/plugins.md."""

from watchnext.api.feed import Feed, open_feed
from watchnext.api.model import Model

__all__ = ["Feed", "Model", "open_feed"]
