"""The report of a run, for the CLI, the alerts and the UI."""

from datetime import date, datetime
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel

from watchnext.errors import InputError
from watchnext.records import PIN_CANNOT_SCORE, Check, Evaluation, ModelCard, TrainingSpec, Verdict
from watchnext.registry import attempts, live, models, runs
from watchnext.registry.attempts import Attempt
from watchnext.registry.database import Transaction
from watchnext.settings import flatten_settings
from watchnext.workspace import Workspace


class StepCost(BaseModel):
    step: str
    started_at: datetime
    seconds: float
    peak_megabytes: int


class Lineage(BaseModel):
    job_key: str
    snapshot_id: str
    settings_hash: str
    code_hash: str
    reference_version: int | None = None
    changed: list[str] = []  # which of data, settings and code differ from the reference's
    changed_settings: dict[str, tuple[Any, Any]] = {}  # the reference's value, then this run's


class Report(BaseModel):
    feed: str
    day: date
    verdict: Verdict
    summary: str
    notes: list[str]
    next_step: str
    superseded: bool  # a later day was live when this one ended
    pin_cannot_score: bool  # the day got no lists, because the pinned model is from other code
    simulated: bool
    version: int | None
    served_by: str | None  # the ranker of `served_version`
    served_version: int | None  # live after this attempt; for the last one on the latest day, live now
    finished_at: datetime
    checks: list[Check]
    evaluation: Evaluation | None
    model: ModelCard | None
    lineage: Lineage
    steps: list[StepCost]
    attempt_key: str
    attempts: list[Attempt]  # every attempt at the day, oldest first
    live_version: int | None  # when the report was built

    @property
    def stopped_by_check(self) -> bool:
        return self.verdict in ("held", "bad_data")

    @property
    def attempt(self) -> Attempt:
        return next(attempt for attempt in self.attempts if attempt.key == self.attempt_key)

    @property
    def earlier_publication(self) -> Attempt | None:
        """The attempt that published this day, if this one came later and did not."""
        published = [attempt for attempt in self.attempts if attempt.verdict == "published"]
        earlier = [attempt for attempt in published if attempt.finished_at and attempt.finished_at < self.finished_at]
        return earlier[-1] if earlier and self.verdict != "published" else None

    def describe_serving(self) -> str:
        if self.live_version is None:
            return "No lists are live."
        if self.served_version == self.live_version:
            return f"Users get the lists of version {self.served_version} ({self.served_by})."
        previous = f"version {self.served_version} was" if self.served_version else "no lists were"
        return f"After this run, {previous} live. Version {self.live_version} is live now."


def build_report(db: Transaction, day: date | None = None, version: int | None = None) -> Report:
    """The last finished run of a day or of a model; with neither, of the latest day."""
    return build_attempt_report(db, attempts.get_latest_result(db, day, version))


def read_report(workspace: Workspace, spec: TrainingSpec) -> Report:
    """Of the workspace's own attempt if that has a verdict, otherwise of the job's last one."""
    with workspace.registry.read() as db:
        own_result = attempts.find_result(db, key=workspace.attempt_id.key) if workspace.attempt_id else None
        result = own_result or attempts.find_result(db, job_key=spec.key)
        if result is None:
            raise InputError(f"This run of {spec.day} has no verdict in the registry. Run the day again.")
        return build_attempt_report(db, result)


def build_attempt_report(db: Transaction, run: sa.Row) -> Report:
    """`run` is a row of `attempts` that has a verdict."""
    state = live.get_live_state(db)
    model = models.find_by_key(db, run.job_key) if run.version else None
    card = model.card if model else None
    evaluation = Evaluation.model_validate(run.evaluation) if run.evaluation else None
    checks = [Check.model_validate(check) for check in run.data_checks + (run.model_checks or [])]
    day_attempts = attempts.list_attempts(db, run.day)
    is_last = attempts.get_latest_result(db, run.day).key == run.key
    served_version = state.model.version if state and is_last and run.day >= state.latest_day else run.served_version
    lineage = Lineage.model_validate(run._asdict())
    reference = models.find_by_key(db, evaluation.reference_key) if evaluation and evaluation.reference_key else None
    return Report(
        feed=db.feed,
        day=run.day,
        verdict=run.verdict,
        summary=run.summary,
        notes=[*([card.note] if card and card.note else []), *run.notes],
        next_step=_describe_next_step(run.verdict, run.day, run.version, checks),
        superseded=run.superseded,
        pin_cannot_score=bool(state and state.pinned_at and PIN_CANNOT_SCORE in run.notes),
        simulated=run.simulated,
        version=run.version,
        served_by=models.find_ranker_name(db, served_version),
        served_version=served_version,
        finished_at=run.finished_at,
        checks=checks,
        evaluation=evaluation,
        model=card,
        lineage=_compare_lineage(lineage, card, reference) if card and reference else lineage,
        steps=[StepCost(**cost) for cost in runs.list_step_costs(db, run.job_key)],
        attempt_key=run.key,
        attempts=day_attempts,
        live_version=state.model.version if state else None,
    )


def _compare_lineage(lineage: Lineage, card: ModelCard, reference: models.Model) -> Lineage:
    hashes = {"data": "snapshot_id", "settings": "settings_hash", "code": "code_hash"}
    before, after = dict(flatten_settings(reference.card.recipe)), dict(flatten_settings(card.recipe))
    pairs = {key: (before.get(key), after.get(key)) for key in sorted({*before, *after})}
    return lineage.model_copy(
        update={
            "reference_version": reference.version,
            "changed": [name for name, key in hashes.items() if getattr(card, key) != getattr(reference.card, key)],
            "changed_settings": {key: pair for key, pair in pairs.items() if pair[0] != pair[1]},
        }
    )


def _describe_next_step(verdict: Verdict, day: date, version: int | None, checks: list[Check]) -> str:
    if regression := next((check for check in checks if check.name == "code_regression" and not check.passed), None):
        return regression.next_step if verdict in ("held", "rejected") else ""
    if verdict == "held":
        return (
            f"Follow the failed checks in `watchnext report --day {day}`. "
            f"If the gain is real: `watchnext promote {version} --reason TEXT`."
        )
    if verdict == "bad_data":
        failed = " ".join(check.name for check in checks if check.blocking and not check.passed)
        return (
            "Repair the source and run the day again. "
            f"If the data is right: `watchnext accept {failed} --day {day} --reason TEXT`, then run the day again."
        )
    if verdict == "rejected":
        return "Nothing, unless it happens on several days running. Then see what changed in `watchnext report`."
    return ""
