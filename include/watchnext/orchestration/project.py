"""Writes the DAG files, the plugin and the settings files into an Airflow home."""

from pathlib import Path

from watchnext.errors import InputError
from watchnext.settings import Settings
from watchnext.settings.reference import render_settings_file

SETTINGS_DIRECTORY = "watchnext_feeds"  # beside the DAG files

_WHEEL_PROJECT = Path(__file__).parents[1] / "project"
PROJECT = _WHEEL_PROJECT if _WHEEL_PROJECT.is_dir() else Path(__file__).parents[3]  # contains dags/ and plugins/


def write_airflow_files(directory: Path, replace: bool) -> list[Path]:
    """Returns the written files. Writes nothing if a file differs and `replace` is false."""
    packaged_files = [file for kind in ("dags", "plugins") for file in sorted(PROJECT.glob(f"{kind}/watchnext_*.py"))]
    contents = {directory / file.relative_to(PROJECT): file.read_bytes() for file in packaged_files}
    modified_files = [file for file, content in contents.items() if file.exists() and file.read_bytes() != content]
    if modified_files and not replace:
        raise InputError(
            f"Edited, or from another version of watchnext: {', '.join(map(str, modified_files))}. "
            "Add --replace to overwrite them. Settings files are never overwritten."
        )
    files_to_write = [file for file in contents if file in modified_files or not file.exists()]
    for file in files_to_write:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(contents[file])
    return files_to_write


def get_settings_path(directory: Path, settings: Settings) -> Path:
    return directory / "dags" / SETTINGS_DIRECTORY / f"{settings.feed}.toml"


def write_settings(file: Path, settings: Settings) -> None:
    explicit_values = {"feed": settings.feed, "source.location": settings.source.location}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        render_settings_file({key: value for key, value in explicit_values.items() if value}), encoding="utf-8"
    )
