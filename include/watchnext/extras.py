"""Checks for optional dependencies."""

from importlib.util import find_spec

from watchnext.errors import InputError


def require_extra(extra: str, module: str, feature: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"{feature} needs the package {module}. Install it with: pip install 'watchnext[{extra}]'")
