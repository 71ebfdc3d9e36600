"""The scope of `watchnext accept`: the accepted violations and their continuation."""

from collections.abc import Iterable, Mapping

from watchnext.records import Acceptance, Check

# A continuing fault varies from day to day.
_SEVERITY_TOLERANCE = 1.25


def apply_acceptances(checks: Iterable[Check], acceptances: Mapping[str, list[Acceptance]]) -> list[Check]:
    """Make each failure that an acceptance covers non-blocking. `acceptances` is keyed by check name, newest first."""
    return [_apply_to_check(check, acceptances.get(check.name, [])) for check in checks]


def _apply_to_check(check: Check, acceptances: list[Acceptance]) -> Check:
    if check.passed or not check.blocking or not acceptances:
        return check
    for acceptance in acceptances:
        if _is_covered(check, acceptance):
            detail = f"{check.detail} Accepted until {acceptance.last_day} by {acceptance.who}: {acceptance.reason}"
            return check.model_copy(update={"blocking": False, "detail": detail})
    suffix = f" This differs from, or is worse than, the failure accepted on {acceptances[0].first_day}."
    return check.model_copy(update={"detail": check.detail.removesuffix(suffix) + suffix})


def _is_covered(check: Check, acceptance: Acceptance) -> bool:
    if acceptance.violations is None:
        return True
    return all(
        subject in acceptance.violations and severity <= _SEVERITY_TOLERANCE * acceptance.violations[subject]
        for subject, severity in check.violations.items()
    )
