"""A feed: its runs, its models and its live lists."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import tomli_w

from watchnext.api.model import Model
from watchnext.delivery.batches import RANKED_SCHEMA, iterate_served_lists
from watchnext.errors import InputError
from watchnext.registry import live, models
from watchnext.reporting.report import Report, build_report, read_report
from watchnext.reporting.status import Status, build_status
from watchnext.settings import Settings, flatten_settings
from watchnext.tasks.local_runner import run_day
from watchnext.tuning.compare import Comparison, compare_variants
from watchnext.tuning.external_lists import compare_lists
from watchnext.workspace import Workspace


class Feed:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def __repr__(self) -> str:
        return f"Feed({self.settings.feed!r})"

    @property
    def settings(self) -> Settings:
        return self._workspace.settings

    def run(self, day: date | str) -> Report:
        """Run one day as `watchnext run` does. A model that passes the gate is published."""
        return read_report(self._workspace, run_day(self._workspace, _parse_day(day)))

    def get_status(self) -> Status:
        return build_status(self._workspace)

    def get_report(self, day: date | str | None = None, version: int | None = None) -> Report:
        """Of a day, or of the run that trained a version; by default, of the latest day."""
        with self._workspace.registry.read() as db:
            return build_report(db, None if day is None else _parse_day(day), version)

    def list_models(self) -> pd.DataFrame:
        with self._workspace.registry.read() as db:
            return pd.DataFrame(models.list_models(db))

    def load_model(self, version: int | None = None) -> Model:
        """By default the live one."""
        with self._workspace.registry.read() as db:
            model = live.require_live_state(db).model if version is None else models.get(db, int(version))
        return Model(self._workspace, model)

    def get_live_lists(self) -> pd.DataFrame:
        """The rows of `watchnext lists`."""
        with self._workspace.registry.read() as db:
            batches = (batch.to_ranked_rows() for batch in iterate_served_lists(db))
            return pa.Table.from_batches(batches, RANKED_SCHEMA).to_pandas()

    def compare_settings(self, day: date | str, settings: Mapping[str, Any]) -> Comparison:
        """Train a variant with `settings` changed, and compare it on the holdout of `day`. Publishes nothing."""
        overrides = _format_overrides(settings)
        return compare_variants(self._workspace, {" ".join(overrides): overrides}, [_parse_day(day)])

    def compare_lists(self, day: date | str, lists: pd.DataFrame | Path | str) -> Comparison:
        """Score rows of user_id, video_id and rank, in a frame or a file, on the holdout of `day`."""
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(lists, pd.DataFrame):
                lists.to_parquet(path := Path(directory, "lists.parquet"), index=False)
                lists = path
            return compare_lists(self._workspace, "lists", str(lists), [_parse_day(day)])


def open_feed(
    config: Path | str | None = None,
    *,
    source: Path | str | None = None,
    home: Path | str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Feed:
    """Open a feed as the command line does, from its settings file and the WATCHNEXT_ environment variables.

    `settings` overrides the file, by nested or dotted keys. With `home`, the registry and the artifacts are in that
    directory, whatever the environment names.
    """
    overrides = _format_overrides(settings or {})
    workspace = Workspace.open(Path(config) if config else None, overrides, str(source) if source else None)
    if home is not None:
        workspace = replace(workspace, home=Path(home).expanduser().resolve(), database_url=None, artifacts_url=None)
    return Feed(workspace)


def _format_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_format_toml_value(key, value)}" for key, value in flatten_settings(settings)]


def _format_toml_value(key: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f'"{name}" = {_format_toml_value(key, item)}' for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_format_toml_value(key, item) for item in value) + "]"
    try:
        return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()
    except TypeError:
        raise InputError(f"Setting {key}: TOML has no value of type {type(value).__name__}. Omit it.") from None


def _parse_day(day: date | str) -> date:
    try:
        return date.fromisoformat(day) if isinstance(day, str) else date(day.year, day.month, day.day)
    except ValueError:
        raise InputError(f"day={day!r} is not a date. Write it as YYYY-MM-DD.") from None
