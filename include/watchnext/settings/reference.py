"""Generates the commented settings file and the text of docs/settings.md."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from watchnext.settings import Settings
from watchnext.settings.model import ModelSettings
from watchnext.settings.section import Section

_CONSTRAINT_TEMPLATES = {
    "ge": "≥ {}",
    "gt": "> {}",
    "le": "≤ {}",
    "lt": "< {}",
    "multiple_of": "multiple of {}",
    "pattern": "`{}`",
}

_FILE_HEADER = """\
## Settings of one watchnext feed. Each is shown with its default: remove the `#` before one to change it.
## `watchnext doctor --config FILE` tries this file, the source, the registry and the storage.
"""

_PAGE_HEADER = """\
# Settings

<!-- Written by `make settings-page`, from include/watchnext/settings. -->

A feed's settings are one TOML file, in which an unknown key is an error. `watchnext init` writes one that holds every
setting as a comment. Commands read `--config FILE`, or else `WATCHNEXT_CONFIG`. `--set KEY=VALUE` overrides one
setting with a TOML value or a bare word:

```sh
watchnext run --day 2024-01-17 --config feed.toml --set ranker=fm --set 'features.video_columns=["language"]'
```

The DAGs read each file in `dags/watchnext_feeds/`, or else `WATCHNEXT_CONFIG`. Where the registry and the artifacts
are is set by [environment variables](deployment.md#environment-variables).

A model is stored with the settings that shaped it, and always scores with them. Changing one of these trains a new
model: {model_settings}.
"""


def render_settings_file(explicit_values: Mapping[str, Any]) -> str:
    """Every setting as a comment, except those given, by dotted key."""
    lines = [_FILE_HEADER]
    for table, fields in _iterate_tables(Settings):
        lines += [f"[{table}]"] if table else []
        for name, field in fields.items():
            key = f"{table}.{name}".lstrip(".")
            default = "" if field.default is None else f" {_format_toml_value(field.default)}"
            lines += [
                f"## {field.description}",
                f"{name} = {_format_toml_value(explicit_values[key])}"
                if key in explicit_values
                else f"# {name} ={default}",
            ]
        lines.append("")
    return "\n".join(lines)


def render_settings_page(component_tables: Mapping[str, type[Section]]) -> str:
    lines = [_PAGE_HEADER.format(model_settings=", ".join(f"`{name}`" for name in ModelSettings.model_fields))]
    sections: dict[str, type[Section]] = {"": Settings, **component_tables}
    for table, fields in chain.from_iterable(_iterate_tables(section, name) for name, section in sections.items()):
        heading = f"## `[{table}]`" if table else "## Top level"
        lines += [heading, "", "| Setting | Default | Allowed | Meaning |", "|---|---|---|---|"]
        for name, field in fields.items():
            default = "" if field.default is None else f"`{_format_toml_value(field.default)}`"
            cells = f"`{name}`", default, _describe_allowed_values(field), str(field.description)
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)


def _iterate_tables(section: type[Section], table: str = "") -> Iterator[tuple[str, dict[str, FieldInfo]]]:
    """Each table's name and scalar settings. Deployment settings come before model settings."""
    fields = sorted(section.model_fields.items(), key=lambda item: not table and item[0] in ModelSettings.model_fields)
    yield table, {name: field for name, field in fields if not isinstance(field.default, Section)}
    for name, field in fields:
        if isinstance(field.default, Section):
            yield from _iterate_tables(type(field.default), f"{table}.{name}".lstrip("."))


def _describe_allowed_values(field: FieldInfo) -> str:
    annotations = field.annotation, *get_args(field.annotation)
    choices = [
        f"`{_format_toml_value(choice)}`"
        for annotation in annotations
        if get_origin(annotation) is Literal
        for choice in get_args(annotation)
    ]
    limits = [
        template.format(getattr(limit, name))
        for name, template in _CONSTRAINT_TEMPLATES.items()
        for limit in field.metadata
        if hasattr(limit, name)
    ]
    return ", ".join(choices + limits)


def _format_toml_value(value: Any) -> str:
    """A single-line TOML value, which TOML libraries cannot write. Strings, numbers and lists use JSON syntax."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {_format_toml_value(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)
