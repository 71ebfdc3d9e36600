"""The inputs of a data check, and the minimum sample sizes.

A small day differs from the last by chance alone, so each check also asks that chance cannot explain what it sees.
"""

from dataclasses import dataclass

from watchnext.data.snapshots.manifest import DayFile, Export
from watchnext.records import Check
from watchnext.settings.data_checks import DataCheckSettings

MIN_REFERENCE_DAYS = 2
MIN_EVENTS = 50
# Events come in sessions, so counts and shares vary about as much as a fifth as many independent events would.
EVENTS_PER_SESSION = 5
STANDARD_ERRORS = 4.0
RECENT_DAYS = 7
REPAIR_ADVICE = "Repair the day at the source and run it again, or accept this check by name if the change is real."


@dataclass(frozen=True)
class DataCheckContext:
    export: Export
    limits: DataCheckSettings
    today: DayFile
    earlier: list[DayFile]  # the reference: never the log's first day, which is partial


def skip_check(name: str, reason: str) -> Check:
    return Check(name=name, passed=True, figure=None, threshold=None, detail=f"Skipped: {reason}.")
