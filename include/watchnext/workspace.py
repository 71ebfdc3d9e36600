"""One feed's settings, artifact store and registry, located by the WATCHNEXT_ environment variables."""

from __future__ import annotations

import os
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property  # noqa: TID251  # Airflow's own environment imports this, and lacks propcache
from pathlib import Path
from typing import TYPE_CHECKING

from watchnext.errors import InputError
from watchnext.records import AttemptId
from watchnext.settings import Settings, load_settings

if TYPE_CHECKING:
    from sqlalchemy import URL

    from watchnext.registry.database import Registry
    from watchnext.storage.store import Store


def get_home_directory() -> Path:
    return Path(os.environ.get("WATCHNEXT_HOME") or ".watchnext").expanduser().resolve()


def read_settings(config: Path | None = None, overrides: Iterable[str] = ()) -> Settings:
    named = os.environ.get("WATCHNEXT_CONFIG")
    return load_settings(config or (Path(named) if named else None), overrides)


@dataclass(frozen=True)
class Workspace:
    """The store and the registry are opened lazily, so that a DAG file can create a workspace."""

    settings: Settings
    home: Path
    # Any of these may contain a password.
    database_url: str | None = field(default=None, repr=False)
    artifacts_url: str | None = field(default=None, repr=False)
    source_override: str | None = field(default=None, repr=False)
    attempt_id: AttemptId | None = None  # of the DAG run or command that is running a day

    @classmethod
    def open(cls, config: Path | None = None, overrides: Iterable[str] = (), source: str | None = None) -> Workspace:
        settings = read_settings(config, overrides)
        # One environment serves every feed, so a feed's own settings come first.
        if not (source or settings.source.location or settings.source.connection_id):
            source = os.environ.get("WATCHNEXT_SOURCE")
        return cls(
            settings,
            get_home_directory(),
            os.environ.get("WATCHNEXT_DATABASE_URL"),
            os.environ.get("WATCHNEXT_ARTIFACTS_URL"),
            source,
        )

    def with_attempt(self, attempt_id: AttemptId) -> Workspace:
        """A copy that shares this workspace's open registry and store."""
        workspace = copy(self)
        object.__setattr__(workspace, "attempt_id", attempt_id)
        return workspace

    @property
    def variables(self) -> dict[str, str]:
        """The environment in which another process, given the same settings, opens the same workspace."""
        named = {
            "WATCHNEXT_HOME": str(self.home),
            "WATCHNEXT_DATABASE_URL": self.database_url,
            "WATCHNEXT_ARTIFACTS_URL": self.artifacts_url,
            "WATCHNEXT_SOURCE": self.source_override,
        }
        return {name: value or "" for name, value in named.items()}

    @cached_property
    def store(self) -> Store:
        from watchnext.storage.store import Store

        root = self.artifacts_url or str(self.home / "artifacts")
        try:
            return Store(f"{root.rstrip('/')}/{self.settings.feed}")
        except (ImportError, ValueError) as error:
            raise InputError(
                f"Cannot use WATCHNEXT_ARTIFACTS_URL: {error}. Give a directory or an fsspec URL."
            ) from None

    @cached_property
    def registry(self) -> Registry:
        from watchnext.registry.database import Registry

        return Registry(self.registry_url(), self.settings.feed)

    def registry_url(self) -> str | URL:
        """Creates the home directory if the registry is an SQLite file in it."""
        from sqlalchemy import URL

        if self.database_url:
            return self.database_url
        self.home.mkdir(parents=True, exist_ok=True)
        return URL.create("sqlite", database=str(self.home / "registry.db"))

    @property
    def simulation_directory(self) -> Path:
        return self.home / "simulated"

    @property
    def simulated(self) -> bool:
        return Path(self.source).resolve().is_relative_to(self.simulation_directory)

    @property
    def has_source(self) -> bool:
        return bool(self.source_override or self.settings.source.location or self.settings.source.connection_id)

    @property
    def source(self) -> str:
        location = self.source_override or self.settings.source.location
        if location:
            return location
        if self.settings.source.connection_id:
            raise InputError("Only the DAGs can read source.connection_id. Give the database's URL with --source.")
        raise InputError("No source is set. Give --source, WATCHNEXT_SOURCE, or source.location in the settings file.")
