"""Declares a function as a check on a model, to be listed in the entry point group watchnext.checks."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from watchnext.checks.model.context import Finding

CheckFunction = TypeVar("CheckFunction", bound=Callable[..., Finding])

DEFAULT_ORDER = 1000


def model_check(
    order: int = DEFAULT_ORDER, settings_class: type[BaseModel] | None = None
) -> Callable[[CheckFunction], CheckFunction]:
    """Checks run by ascending `order`, and the first failure becomes the verdict's summary.

    The function receives a `ModelCheckContext` and, given a `settings_class`, the table `[checks.plugins.NAME]`.
    It raises `DoesNotApply` if it has nothing to measure.
    """

    def declare(function: CheckFunction) -> CheckFunction:
        declared: Any = function
        declared.order, declared.Settings = order, settings_class
        return function

    return declare
