"""Line charts as inline SVG. They carry no colours: page.css styles each series by its name, light and dark."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import lru_cache, partial
from itertools import groupby, pairwise
from typing import Any
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup

from watchnext.records import Evaluation, RealizedQuality
from watchnext.registry.attempts import Attempt
from watchnext.ui.rendering import format_label

Series = dict[str, list[Any]]

_X_LABELS = 8
_DENSE_DAY_COUNT = 120  # days, beyond which the dots shrink
_GAP = None, None


@dataclass(frozen=True)
class QualityPoint:
    """One day's NDCG@20 by system."""

    attempt: Attempt
    link: str
    model: float
    popularity: float
    tag_rule: float
    band: tuple[float, float]  # the paired interval of the lead over popularity, added to `popularity`

    @classmethod
    def create(cls, attempt: Attempt, evaluation: Evaluation, link: str) -> "QualityPoint":
        model, popularity, tag_rule = (
            evaluation.metrics[system]["all"].ndcg20 for system in ("model", "popularity", "tag_rule")
        )
        lead = evaluation.differences["popularity"]["all"]
        return cls(attempt, link, model, popularity, tag_rule, (max(popularity + lead.low, 0), popularity + lead.high))

    @property
    def x(self) -> int:
        return self.attempt.day.toordinal()


@lru_cache(maxsize=32)  # pygal takes most of the overview's time, and the values change only when a run ends
def render_quality_chart(points: tuple[QualityPoint, ...], realized: tuple[RealizedQuality, ...]) -> Markup:
    """Both arguments are sorted by day."""
    first, last = points[0].x, points[-1].x
    top = 1.12 * max(max(point.band[1], point.popularity, point.tag_rule) for point in points) or 1
    realized_values = {x: result.ndcg20 for result in realized if first <= (x := result.day.toordinal()) <= last}
    top = max([top, *(1.05 * value for value in realized_values.values())])
    series: Series = {"band": _build_band({point.x: point.band for point in points})}
    series["change"] = [
        mark for before, point in pairwise(points) for mark in _build_change_markers(before.attempt, point, top)
    ]
    series["tag_rule"] = _build_line({point.x: point.tag_rule for point in points})
    series["popularity"] = _build_line({point.x: point.popularity for point in points})
    series["realized"] = _build_line(realized_values)
    radius = 3 if last - first > _DENSE_DAY_COUNT else 5
    dots = {point.x: _build_dot(point, radius) for point in points}
    series["model"] = [item for days in _split_at_gaps(dots) for item in (*(dots[x] for x in days), _GAP)]
    return _render_daily_chart(series, first, last, (0, top))


def render_lift_chart(lifts: Mapping[date, tuple[float, float, float]], planned_end: date) -> Markup:
    """Each day's low, lift and high. The first days' intervals are vast, so they are cut at the chart's edge."""
    axis_limit = 2 * max(map(abs, [*lifts.values()][-1])) or 1
    axis_limit = max(axis_limit, 1.1 * max(abs(lift) for _, lift, _ in lifts.values()))
    first, last = min(lifts).toordinal(), max(*lifts, planned_end).toordinal()
    spans = {day.toordinal(): (max(low, -axis_limit), min(high, axis_limit)) for day, (low, _, high) in lifts.items()}
    series: Series = {
        "band": _build_band(spans),
        "zero": [(first - 0.5, 0), (last + 0.5, 0)],
        "model": [
            {"value": (day.toordinal(), lift), "tooltip": f"{day}: {lift:+.1%} ({low:+.1%} to {high:+.1%})"}
            | {"node": {"r": 4}}
            for day, (low, lift, high) in lifts.items()
        ],
    }
    bottom, top = min(0, *(low for low, _ in spans.values())), max(0, *(high for _, high in spans.values()))
    return _render_daily_chart(series, first, last, (bottom, top), value_formatter=lambda value: f"{100 * value:+.3g}%")


def render_learning_chart(curve: Sequence[Mapping[str, float]], unit: str, kept: float | None) -> Markup:
    def dot(point: Mapping[str, float]) -> dict[str, Any]:
        node = {"class": "dot published", "r": 6} if point[unit] == kept else {"r": 3}
        tooltip = f"{unit} {point[unit]}: NDCG@20 {point['ndcg20']:.4f}"
        return {"value": (point[unit], point["ndcg20"]), "tooltip": tooltip, "node": node}

    labels = [point[unit] for point in curve][:: len(curve) // _X_LABELS + 1]
    return _render_chart({"model": list(map(dot, curve))}, width=580, x_labels=labels)


def _split_at_gaps(days: Iterable[int]) -> list[list[int]]:
    """Ranges of consecutive days. Nothing is drawn across a day without a value."""
    return [[x for _, x in group] for _, group in groupby(enumerate(days), lambda pair: pair[1] - pair[0])]


def _build_segment(days: list[int], values: Mapping[int, float]) -> list[tuple[float, float]]:
    """Extended by half a day at each end, so that a single day is visible."""
    return [(days[0] - 0.5, values[days[0]]), *((x, values[x]) for x in days), (days[-1] + 0.5, values[days[-1]])]


def _build_line(values: Mapping[int, float]) -> list[Any]:
    return [item for days in _split_at_gaps(values) for item in (*_build_segment(days, values), _GAP)]


def _build_band(spans: Mapping[int, tuple[float, float]]) -> list[Any]:
    """One outline per range of days: along the top, and back along the bottom."""
    lows, highs = ({x: span[side] for x, span in spans.items()} for side in (0, 1))
    outlines = (_build_segment(days, highs) + _build_segment(days, lows)[::-1] for days in _split_at_gaps(spans))
    return [item for outline in outlines for item in (*outline, _GAP)]


def _build_dot(point: QualityPoint, radius: int) -> dict[str, Any]:
    attempt, (low, high) = point.attempt, point.band
    return {
        "value": (point.x, point.model),
        "xlink": {"href": point.link},
        "node": {"class": f"dot {attempt.verdict}", "r": radius + 2 * (attempt.verdict in ("held", "rejected"))},
        "tooltip": f"{attempt.day}: version {attempt.version}, {format_label(attempt.state)}\n"
        f"NDCG@20 {point.model:.4f} ({low:.4f} to {high:.4f})\n"
        f"popularity {point.popularity:.4f}, old feed {point.tag_rule:.4f}",
    }


def _build_change_markers(before: Attempt, point: QualityPoint, top: float) -> Iterator[Any]:
    attempt = point.attempt
    changed = ["settings"] * (attempt.settings_hash != before.settings_hash) + ["code"] * (
        attempt.code_hash != before.code_hash
    )
    if changed:
        yield {"value": (point.x, 0), "node": {"r": 0}}
        yield {
            "value": (point.x, top),
            "xlink": {"href": f"{point.link}#changes"},
            "node": {"class": f"dot {changed[-1]}", "r": 4},
            "tooltip": f"{attempt.day}: the {' and the '.join(changed)} changed",
        }
        yield _GAP


def _render_daily_chart(series: Series, first: int, last: int, heights: tuple[float, float], **options: Any) -> Markup:
    days = range(last, first - 1, -((last - first) // _X_LABELS + 1))
    labels = [{"value": day, "label": f"{date.fromordinal(day):%b %d}"} for day in reversed(days)]
    return _render_chart(
        series, width=1200, range=heights, xrange=(first - 0.5, last + 0.5), x_labels=labels, **options
    )


def _render_chart(series: Series, **options: Any) -> Markup:
    chart = pygal.XY(
        css=[],
        js=[],
        show_legend=False,
        disable_xml_declaration=True,
        truncate_label=-1,
        min_scale=3,
        max_scale=8,
        margin=6,
        margin_left=14,
        height=250,
        **options,
    )
    for name, values in series.items():
        chart.add(name, values, show_dots=name in ("model", "change"), allow_interruptions=True)
    chart.add_xml_filter(partial(_strip_pygal_markup, list(series)))
    return Markup(chart.render())


def _strip_pygal_markup(names: list[str], root: Element) -> Element:
    """Names the series, and drops pygal's own styles, script, and the data that the script would read."""
    for parent in list(root.iter()):
        classes = parent.get("class", "").split()
        if "series" in classes:
            parent.set("class", f"series {names[int(classes[1].removeprefix('serie-'))]}")
        removed_tags = ("defs", "desc", "title") if parent is root or "guides" in classes else ("desc",)
        parent[:] = [child for child in parent if isinstance(child.tag, str) and child.tag not in removed_tags]
    return root
