"""Normalizes the user and video ids that an operator passes to a command."""

from collections.abc import Iterable

from watchnext.errors import InputError


def parse_ids(values: Iterable[str], kind: str) -> dict[str, set[str]]:
    """Each trimmed, non-blank id, with its spellings: a typed source column keeps surrounding whitespace."""
    spellings: dict[str, set[str]] = {}
    for value in values:
        validate_id(value, kind)
        if trimmed := value.strip():
            spellings.setdefault(trimmed, {trimmed}).add(value)
    if not spellings:
        raise InputError(f"Give at least one {kind} id that is not blank.")
    return spellings


def validate_id(value: str, kind: str) -> None:
    if "\0" in value or value != value.encode(errors="replace").decode():
        raise InputError(f"A {kind} id must be UTF-8 text without NUL, but got {value!a}. Check how it was copied.")


def format_ids(ids: Iterable[str]) -> str:
    return ", ".join(map(repr, ids))
