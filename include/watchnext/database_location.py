"""A source location that opens through an Airflow hook."""

from collections.abc import Callable
from typing import Any, Self


class DatabaseLocation(str):
    """The text is a SQLAlchemy URL, which is all that another interpreter receives."""

    create_engine: Callable[[], Any]

    def __new__(cls, url: str, create_engine: Callable[[], Any]) -> Self:
        location = super().__new__(cls, url)
        location.create_engine = create_engine
        return location
