"""Describes what a run that waits for its day is waiting for."""

from datetime import date

from watchnext.redaction import redact_secrets
from watchnext.settings import Settings


def describe_completeness_condition(settings: Settings, day: date) -> str:
    if marker_file := settings.source.marker_file:
        return f"the marker file {redact_secrets(marker_file.replace('{day}', str(day)))}"
    if settings.source.complete_query:
        return "source.complete_query to return true"
    return f"an event after the end of that day ({settings.timezone}), and for its row count to stop changing"


def describe_wait(settings: Settings, day: date) -> str:
    return (
        f"{day} is not complete: waiting up to {settings.operations.wait_hours:g} hours for "
        f"{describe_completeness_condition(settings, day)}. To run it anyway, as for the last day of a fixed log, "
        f"trigger the DAG with `day` set to {day} and `wait` off."
    )
