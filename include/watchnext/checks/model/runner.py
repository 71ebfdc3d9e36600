"""Runs every installed check on a model."""

from collections.abc import Collection

from pydantic import BaseModel

from watchnext.checks.model.context import DoesNotApply, ModelCheckContext
from watchnext.checks.model.declaration import DEFAULT_ORDER
from watchnext.errors import InputError
from watchnext.model.components import ComponentRegistry, parse_settings_table
from watchnext.records import Check
from watchnext.settings.checks import CheckSettings

CHECKS = ComponentRegistry("watchnext.checks")


def list_check_names() -> list[str]:
    """In execution order."""
    return sorted(CHECKS, key=lambda name: getattr(CHECKS[name], "order", DEFAULT_ORDER))


def validate_check_settings(settings: CheckSettings) -> None:
    # Without its entry points, the gate would run no check and pass every model.
    if not CHECKS:
        raise InputError("No check is registered in the entry point group watchnext.checks. Reinstall watchnext.")
    for name in settings.plugins:
        CHECKS.require(name, "checks.plugins")
        if _parse_own_settings(name, settings) is None:
            raise InputError(f"Setting checks.plugins.{name}: that check has no settings of its own. Remove the table.")


def run_checks(context: ModelCheckContext, waived_violations: Collection[str]) -> tuple[list[Check], list[str]]:
    """The results, and the blocking violations as `check: subject`. A violation in `waived_violations` only warns."""
    validate_check_settings(context.limits)  # this worker may lack a plugin that the exporting one has
    results = [run_check(name, context, waived_violations) for name in list_check_names()]
    return [check for check, _ in results], [violation for _, violations in results for violation in violations]


def run_check(name: str, context: ModelCheckContext, waived_violations: Collection[str]) -> tuple[Check, list[str]]:
    own_settings = _parse_own_settings(name, context.limits)
    try:
        finding = CHECKS[name](context) if own_settings is None else CHECKS[name](context, own_settings)
    except DoesNotApply as reason:
        return create_skipped_check(name, str(reason)), []
    violations = [f"{name}: {subject}" for subject in finding.culprits if finding.blocking and not finding.passed]
    is_waived = bool(violations) and set(violations) <= set(waived_violations)
    check = Check(
        name=name,
        passed=finding.passed,
        figure=finding.figure,
        threshold=finding.threshold,
        detail=finding.detail + " A model with this finding was promoted, so it only warns." * is_waived,
        next_step="" if finding.passed else finding.next_step,
        blocking=finding.blocking and not is_waived,
    )
    return check, violations


def create_skipped_check(name: str, reason: str) -> Check:
    return Check(name=name, passed=True, figure=None, threshold=None, detail=f"Does not apply: {reason}.")


def _parse_own_settings(name: str, settings: CheckSettings) -> BaseModel | None:
    if (settings_class := getattr(CHECKS[name], "Settings", None)) is None:
        return None
    return parse_settings_table(settings_class, settings.plugins.get(name, {}), f"checks.plugins.{name}")
