"""Lists what changed since the reference, and the commands that measure each change separately."""

import json
import shlex
from typing import Any

from watchnext.checks.gate import format_interval
from watchnext.checks.model.context import DoesNotApply, Finding, ModelCheckContext
from watchnext.checks.model.declaration import model_check
from watchnext.records import ModelCard
from watchnext.settings import flatten_settings
from watchnext.settings.model import ModelSettings


@model_check(order=120)
def check_attribution(context: ModelCheckContext) -> Finding:
    reference, card = context.reference, context.card
    if reference is None:
        raise DoesNotApply("there is no reference model to differ from")
    # Validated, so that a setting which the reference's code lacked has the default that it is rescored with.
    before, after = (
        _flatten_model_settings(ModelSettings.model_validate(reference.recipe)),
        _flatten_model_settings(context.model_settings),
    )
    keys = [key for key in after if before.get(key) != after[key]]
    causes = ["the data"] * (card.snapshot_id != reference.snapshot_id)
    causes += [f"{key} ({_format_toml_value(before.get(key))} to {_format_toml_value(after[key])})" for key in keys]
    causes += ["the code"] * (card.code_hash != reference.code_hash)
    move = format_interval(context.evaluation.differences["reference"]["all"])
    detail = f"Changed since the reference model of {reference.day}: {', '.join(causes) or 'nothing'}. "
    detail += f"The move of {move} is " + ("unattributed." if len(causes) > 1 else "from that alone.")
    steps = []
    if variant := [key for key in keys if key != "horizon_days" and after[key] is not None]:
        base = before | {"horizon_days": after["horizon_days"]}
        command = _build_compare_command(card, base, {key: after[key] for key in variant})
        steps.append(f"`{command}` measures the settings alone.")
    if card.code_hash != reference.code_hash:
        command = _build_compare_command(reference, before, {})
        steps.append(f"`{command}` measures the code alone, beside `watchnext report --day {reference.day}`.")
    next_step = " ".join([*steps, "Add this run's --source and --config."]) if steps else "Change one thing a day."
    return Finding(len(causes) <= 1, len(causes), 1, detail, next_step, blocking=False)


def _flatten_model_settings(model_settings: ModelSettings) -> dict[str, Any]:
    return dict(flatten_settings(model_settings.model_settings.model_dump(mode="json")))


def _format_toml_value(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _build_compare_command(card: ModelCard, base: dict[str, Any], variant: dict[str, Any]) -> str:
    defaults = _flatten_model_settings(ModelSettings())
    base = {key: value for key, value in base.items() if key in variant or value != defaults.get(key)}
    arguments = ["watchnext", "compare", "--day", str(card.day)]
    for option, values in (("--base", base), ("--set", variant)):
        arguments += [
            word
            for key, value in values.items()
            if value is not None
            for word in (option, f"{key}={_format_toml_value(value)}")
        ]
    return shlex.join(arguments + ["--each"] * (len(variant) > 1))
