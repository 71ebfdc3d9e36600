"""Result records of an experiment. Imports no numeric library."""

from datetime import date, timedelta
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from watchnext.settings.experiments import ExperimentSettings

Finding = Literal["better", "worse", "flat", "too_early", "inconclusive", "void"]

# In order of priority: the first metric that the log supports is the primary metric.
METRICS = {
    "watch_seconds": "watch time",
    "qualified_watches": "qualified watches",
    "likes": "likes",
    "shares": "shares",
}
_REPLAY_CAVEAT = (
    "This is a replay: these days were over before its lists went live. "
    "Once the feed catches up, a running read restarts from the day on which they did."
)


class Lift(BaseModel, frozen=True):
    """One per-user metric, in an arm versus the control. Lifts are fractions, or None with too few nonzero values."""

    control_mean: float
    mean: float
    lift: float | None = None
    low: float | None = None
    high: float | None = None
    detectable: float | None = None  # minimum detectable effect at 80% power
    variance_removed: float = 0  # by CUPED
    finding: Finding = "too_early"


class Look(BaseModel, frozen=True):
    """An interim analysis of the cumulative totals from the phase's first day through `day`."""

    day: date
    users: dict[str, int]
    sample_ratio_p: float
    sample_ratio_passed: bool
    lifts: dict[str, dict[str, Lift]]  # by arm, without the control, then by metric; withheld if the ratio failed


class Result(BaseModel, frozen=True):
    looks: list[Look] = []
    final: bool = False  # measured on a day after the read's end, with its late events
    replay: bool = False  # its days ended before its lists went live


class ExperimentPhase(Result, frozen=True):
    """A period of an experiment during which no arm changed. The manual calls it a read."""

    number: int
    settings: ExperimentSettings
    rankers: dict[str, str]  # by arm
    state: Literal["running", "void", "ended", "stopped"]
    reason: str  # why it is not running
    first_day: date
    last_day: date | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdicts(self) -> dict[str, str]:
        """By arm: the finding on the leading metric, or `inconclusive`, `imbalanced` or `void`."""
        return {arm: self._compute_verdict(arm)[0] for arm in list(self.settings.arms)[1:]}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> str:
        return " ".join(dict.fromkeys(self._compute_verdict(arm)[1] for arm in self.verdicts))

    @property
    def caveat(self) -> str:
        return _REPLAY_CAVEAT if self.replay and self.looks else ""

    @property
    def end(self) -> date:
        """The last day of the analysis window."""
        return min(self.first_day + timedelta(days=self.settings.analysis.days - 1), self.last_day or date.max)

    @property
    def over(self) -> bool:
        """Whether the analysis window is closed."""
        return self.state != "running" or len(self.looks) >= self.settings.analysis.days

    @classmethod
    def from_row(cls, row: Any) -> "ExperimentPhase":
        """From a row of the registry."""
        rankers = {arm: treatment["ranker"] for arm, treatment in row.treatments.items()}
        phase = cls(**row._asdict(), **row.result or {}, rankers=rankers)
        for lifts in (lifts for look in phase.looks[-1:] for lifts in look.lifts.values()):
            lifts.update({metric: phase._apply_phase_state(lift) for metric, lift in lifts.items()})
        return phase

    def _apply_phase_state(self, lift: Lift) -> Lift:
        """Adjusts a stored finding to the phase's current state."""
        if self.state == "void":
            return lift.model_copy(update={"finding": "void"})
        if self.over and lift.finding == "too_early":
            return lift.model_copy(update={"finding": "inconclusive"})
        return lift

    def _compute_verdict(self, arm: str) -> tuple[str, str]:
        if self.state == "void":
            return "void", f"This read is void: draw nothing from it. {self.reason}"
        undecided, prefix = ("inconclusive", "Inconclusive") if self.over else ("too_early", "Too early")
        if not self.looks:
            return undecided, f"{prefix}: no day has been measured."
        look = self.looks[-1]
        if not any(look.users.values()):
            reason = (
                "`watchnext serve` has shown nobody a list" if self.settings.analysis.population == "exposed" else ""
            )
            return undecided, f"{prefix}: {reason or 'nobody is assigned to an arm'}."
        if not look.sample_ratio_passed:
            return "imbalanced", (
                f"Results are withheld: the arms' sizes do not fit their shares (p = {look.sample_ratio_p:.2g}). "
                "Find where users are lost or misassigned, then begin again under a new name."
            )
        metric, lift = next(iter(look.lifts[arm].items()))
        if lift.lift is None or lift.detectable is None:
            return undecided, f"{prefix} for {arm}: too few users have any {METRICS[metric]}."
        measured = f"{METRICS[metric]} per user {lift.lift:+.1%} ({lift.low:+.1%} to {lift.high:+.1%})"
        if lift.finding in ("better", "worse"):
            return lift.finding, f"Arm {arm} is {lift.finding} than {next(iter(self.settings.arms))}: {measured}."
        if lift.finding == "flat":
            return "flat", f"Arm {arm} is flat: {measured}, though a lift of {lift.detectable:.1%} would have shown."
        if lift.detectable <= (smallest_effect := self.settings.analysis.smallest_effect):
            return (
                undecided,
                f"{prefix} for {arm}: {measured}, which does not rule out a change of {smallest_effect:.1%}.",
            )
        return undecided, f"{prefix} for {arm}: {measured}, and a lift under {lift.detectable:.1%} could be missed."
