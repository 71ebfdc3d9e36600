"""One typed TOML file, with `KEY=VALUE` overrides on top."""

import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, ValidationError, field_validator, model_validator

from watchnext.errors import InputError
from watchnext.settings.checks import CheckSettings
from watchnext.settings.data_checks import DataCheckSettings
from watchnext.settings.experiments import ExperimentSettings
from watchnext.settings.integrations import MlflowSettings, SinkName, SinkSettings
from watchnext.settings.labels import LabelSettings
from watchnext.settings.model import ModelSettings
from watchnext.settings.operations import OperationsSettings
from watchnext.settings.serving import ServingSettings
from watchnext.settings.source import SourceSettings


class Settings(ModelSettings):
    feed: str = Field("default", pattern=r"^[a-z][a-z0-9_]{0,39}$", description="Names this feed in the registry.")
    timezone: str = Field("UTC", description="IANA zone in which days end, and in which times without one are read.")
    text_model: str | None = Field(
        None,
        min_length=1,
        description="ONNX model, such as `Xenova/all-MiniLM-L6-v2`, that embeds `title` and `description`. "
        "Needs the `text` extra.",
    )
    source: SourceSettings = SourceSettings()
    labels: LabelSettings = LabelSettings()
    data_checks: DataCheckSettings = DataCheckSettings()
    checks: CheckSettings = CheckSettings()
    operations: OperationsSettings = OperationsSettings()
    serving: ServingSettings = ServingSettings()
    sinks: dict[SinkName, SinkSettings] = Field(
        {}, description="Stores that receive a copy of the served lists, by name. See docs/serving.md."
    )
    mlflow: MlflowSettings = MlflowSettings()
    experiment: ExperimentSettings = ExperimentSettings()

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, OSError, ValueError):
            raise ValueError("expected an IANA time zone, such as Europe/Paris") from None
        return name

    @model_validator(mode="after")
    def _validate_arm_settings(self) -> Self:
        self.experiment.build_model_settings_by_arm(self)
        for name, arm in self.experiment.arms.items():
            if arm.incumbent and (arm.settings or self.source.incumbent is None):
                raise ValueError(f"experiment.arms.{name}.incumbent needs source.incumbent, and excludes `settings`")
        return self

    @property
    def user_columns(self) -> tuple[str, ...]:
        all_model_settings = self.model_settings, *self.experiment.build_model_settings_by_arm(self).values()
        return tuple(
            sorted({column for model_settings in all_model_settings for column in model_settings.user_columns})
        )

    @property
    def extra_video_columns(self) -> tuple[str, ...]:
        all_model_settings = self.model_settings, *self.experiment.build_model_settings_by_arm(self).values()
        return tuple(
            sorted({column for model_settings in all_model_settings for column in model_settings.extra_video_columns})
        )


def load_settings(file: Path | None = None, overrides: Iterable[str] = ()) -> Settings:
    try:
        values = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"Cannot read the settings file {file}: {error}. Give a UTF-8 TOML file.") from None
    return _validate_settings(values, overrides)


def with_overrides(settings: Settings, overrides: Iterable[str]) -> Settings:
    return _validate_settings(settings.model_dump(), overrides)


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as (dotted key, value) pairs."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _validate_settings(values: dict[str, Any], overrides: Iterable[str]) -> Settings:
    for override in overrides:
        _apply_override(values, override)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise InputError(" ".join(map(_describe_validation_error, error.errors()))) from None


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError("An override has no '='. Write KEY=VALUE, such as horizon_days=3.")
    *tables, name = key.strip().split(".")
    for table in tables:
        values = values.setdefault(table, {})
        if not isinstance(values, dict):
            raise InputError(f"Setting {key}: {table} is a value, not a table. See docs/settings.md.")
    try:
        values[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        values[name] = text.strip()


def _describe_validation_error(error_details: Any) -> str:
    """Omits the value, which may be a URL with a password."""
    key = ".".join(map(str, error_details["loc"]))
    if error_details["type"] == "extra_forbidden":
        close_matches = difflib.get_close_matches(key, dict(flatten_settings(Settings().model_dump())), n=1)
        return f"Unknown setting {key}. " + (
            f"Did you mean {close_matches[0]}?" if close_matches else "See docs/settings.md."
        )
    message = error_details["msg"].removeprefix("Value error, ")
    if error_details["type"] == "tuple_type":
        message = 'expected a list, such as ["a", "b"]'
    return f"Setting {key}: {message}." if key else f"Settings: {message}."
