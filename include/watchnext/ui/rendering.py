"""Turns a template and its values into a page that needs no other file."""

import base64
import hashlib
import math
import re
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from watchnext.checks.gate import classify_difference
from watchnext.reporting.feature_labels import get_feature_label
from watchnext.reporting.figures import format_figure, summarize_checks, summarize_retrievers
from watchnext.reporting.waiting import describe_completeness_condition

TEMPLATES = Path(__file__).parent / "templates"


def render_template(template: str, **values: Any) -> str:
    return _create_environment().get_template(template).render(**{"links": None} | values)


@cache
def get_content_policy() -> str:
    """Only the pages' own script may run, and nothing is fetched from elsewhere."""
    script = base64.b64encode(hashlib.sha256(_read_asset("page.js").encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{script}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'"
    )


def _format_identifier(text: str) -> Markup:
    """Allows a line break after each separator, so that a long id need not break inside a word."""
    return Markup("<wbr>").join(re.findall(r"[^_.:/-]*[_.:/-]*", text)[:-1])


def format_label(name: str) -> str:
    return name.replace("_", " ")


def _format_prose(text: object) -> Markup:
    """Marks up the commands that a message quotes in backticks, and keeps each date on one line."""
    html = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    return Markup(re.sub(r"\b\d{4}-\d\d-\d\d\b", r"<time>\g<0></time>", html))


def _format_number(value: float | None, spec: str | None = None) -> str:
    return (format_figure(value) if value is None or spec is None else format(value, spec)).replace("-", "−")


def _format_relative(lead: float, level: float, as_multiple: bool) -> str:
    """A difference from a baseline's level: as a percentage of it, or as the multiple that results."""
    if not level:
        return _format_number(lead, "+.4f")
    return f"{1 + lead / level:,.1f}×" if as_multiple else _format_number(lead / level, "+.1%")


def _format_duration(hours: float) -> str:
    count, unit = (round(hours), "hour") if hours < 48 else (round(hours / 24), "day")
    return f"{count:,} {unit}{'s' * (count != 1)}" if count > 0 else "under an hour"


def _format_time(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M %Z}"


def _read_asset(name: str) -> Markup:
    return Markup((TEMPLATES / name).read_text(encoding="utf-8"))


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "label": format_label,
        "feature_label": get_feature_label,
        "prose": _format_prose,
        "number": _format_number,
        "span": _format_duration,
        "moment": _format_time,
    }
    environment.filters |= {"relative": _format_relative, "log": math.log1p, "identifier": _format_identifier}
    environment.globals |= {
        "style": _read_asset("page.css"),
        "script": _read_asset("page.js"),
        "policy": get_content_policy(),
    }
    environment.globals |= {"classify_difference": classify_difference, "summarize_checks": summarize_checks}
    environment.globals["describe_completeness_condition"] = describe_completeness_condition
    environment.globals["summarize_retrievers"] = summarize_retrievers
    return environment
