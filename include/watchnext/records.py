"""Records that the tasks exchange and the registry stores. Imports no numeric library."""

import math
import uuid
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, computed_field

from watchnext.hashing import compute_digest
from watchnext.settings.experiments import ExperimentSettings
from watchnext.settings.model import ModelSettings
from watchnext.storage.prefixes import WORK_PREFIX

Verdict = Literal["published", "archived", "rejected", "held", "bad_data"]
AttemptOrigin = Literal["dag", "command", "promotion", "unrecorded"]


@dataclass(frozen=True)
class AttemptId:
    """Identifies one DAG run, clearing or command."""

    origin: AttemptOrigin
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    dag_run_id: str | None = None


INCUMBENT = "incumbent"  # the system, and the `ranker` of an arm, whose lists come from source.incumbent


class TrainingSpec(BaseModel, frozen=True):
    """The inputs that determine a model: a snapshot, the model settings and the code hash."""

    day: date
    snapshot_id: str
    # A cleared task of an earlier release's run reads an XCom in which this field is named `recipe`.
    model_settings: ModelSettings = Field(validation_alias=AliasChoices("model_settings", "recipe"))
    code_hash: str

    @property
    def key(self) -> str:
        """Also the key of the model that this spec describes."""
        return compute_digest([self.snapshot_id, self.model_settings.hash, self.code_hash])

    @property
    def directory(self) -> str:
        """The key prefix of the spec's working files, which may contain per-user data and can be recomputed."""
        return f"{WORK_PREFIX}/{self.day}/{self.snapshot_id}/{self.key}"


class ModelCard(BaseModel, frozen=True):
    """A trained model or a fixed rule. Its files, under `models/<key>/`, contain no per-user data."""

    key: str
    day: date
    ranker: str
    snapshot_id: str
    settings_hash: str
    code_hash: str
    feature_version: int
    recipe: dict[str, Any]  # not ModelSettings, because later code must open cards with settings that it has removed
    trained: bool  # False for a fixed rule
    note: str = ""  # why `ranker` differs from the configured one
    training: dict[str, Any] = {}  # trees, learning curve, feature importance, windows

    def has_objective_of(self, settings: ModelSettings) -> bool:
        """Otherwise the gate cannot compare this model with one of `settings`: each wins by its own objective."""
        own = self.recipe.get("objective", "watches"), self.recipe.get("objective_weight")
        return own == (settings.objective, settings.objective_weight)


class Check(BaseModel, frozen=True):
    name: str
    passed: bool
    figure: float | None  # None where the check had nothing to measure
    threshold: float | None
    detail: str  # the measurement, as a sentence
    next_step: str = ""  # what to look at, if it failed
    blocking: bool = True  # whether a failure stops the run or only warns
    violations: dict[str, float] = {}  # of a failed data check: the severity of each thing that it found

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Literal["passed", "skipped", "warning", "failed"]:
        """A skipped check has `passed` set, because it stops nothing."""
        if self.passed:
            return "skipped" if self.figure is None else "passed"
        return "failed" if self.blocking else "warning"


class Acceptance(BaseModel, frozen=True):
    """An accepted failure of one data check."""

    first_day: date
    last_day: date
    who: str
    reason: str
    violations: dict[str, float] | None  # None if the failure was recorded without them


class Difference(BaseModel, frozen=True):
    """A mean per-user difference with its paired 95% interval."""

    mean: float
    low: float
    high: float

    def format_with_margin(self, sign: str = "") -> str:
        """To two significant digits of the margin."""
        margin = (self.high - self.low) / 2
        decimals = max(1 - math.floor(math.log10(margin)), 0) if margin > 1e-9 else 0
        return f"{self.mean:{sign}.{decimals}f} ±{margin:.{decimals}f}"


class Metrics(BaseModel, frozen=True):
    users: int
    ndcg20: float
    ndcg100: float
    recall100: float
    catalogue_coverage: float
    tail_recall100: float | None = None  # of the watches of videos outside those that make up half of all events
    top10_concentration: float | None = None  # share of all top-10 positions that the 10 most listed videos take


class Replay(BaseModel, frozen=True):
    """A passed model's own day, run again by newer code and compared with the results recorded on that day."""

    model_key: str
    day: date
    trained: bool  # False if that model is a fixed rule
    users: int
    recorded_ndcg20: float
    difference: Difference  # the new code's NDCG@20 minus the recorded one
    paired: bool  # False if only the mean was recorded

    @property
    def ndcg20(self) -> float:
        return self.recorded_ndcg20 + self.difference.mean


class RealizedQuality(BaseModel, frozen=True):
    """NDCG@20 of a sample of the lists published for `day`, on the following horizon, with its 95% interval."""

    day: date
    version: int
    users: int
    ndcg20: float
    low: float
    high: float


class ListsProvenance(BaseModel, frozen=True):
    """Whether lists made elsewhere can be compared fairly on a holdout."""

    timing: Literal["before_holdout", "after_holdout_start", "unknown"]
    users_without_list: int
    note: str


class RandomizedEstimate(BaseModel, frozen=True):
    """Outcomes per impression of a system's listed videos, by name: `qualified`, `watch_seconds`, `liked` and so on."""

    impressions: int  # randomized ones whose video was in the user's list
    rates: dict[str, Difference]  # each mean, with its 95% interval
    leads: dict[str, Difference]  # the evaluated model's rate minus this system's


class Evaluation(BaseModel, frozen=True):
    """The holdout's results. Systems are `model`, `popularity`, `tag_rule`, `best_retriever`, and where they
    apply `own_history` and `reference`.

    Segments are `all`, `cold`, `rare`, `regular` and its part `niche`; one without users is left out.
    """

    holdout_start: int
    holdout_end: int
    reference_key: str | None = None
    metrics: dict[str, dict[str, Metrics]] = {}  # system, then segment
    differences: dict[str, dict[str, Difference]] = {}  # the model's NDCG@20 minus a system's, then segment
    coverage: dict[str, float] = {}  # share of next watches held by `pool`, `random_pool`, `popularity_pool`, a source
    pool_share: dict[str, float] = {}  # share of the pool that each source proposed
    retriever_ndcg20: dict[str, float] = {}  # of each retriever's own order, filled up with popular videos
    data_shares: dict[str, float] = {}  # by each retriever that samples: the share of the events that its fit used
    excluded_share: float | None = None  # of the holdout's watches, left out by `rules.exclude_seen`
    funnel: dict[str, int] = {}  # videos left after each stage
    stage_microseconds: dict[str, float] = {}  # CPU time per user in each stage, under a coarse stage
    noise_floors: dict[str, float] = {}  # the gate's floor for the difference from each system
    replay: Replay | None = None  # only after a code change
    realized: list[RealizedQuality] = []  # of earlier days' lists whose horizon has now ended
    incumbent: ListsProvenance | None = None  # of the system `incumbent`
    randomized: dict[str, RandomizedEstimate] = {}  # by system, where the holdout has randomized impressions
    held_arms: dict[str, int] = {}  # the version of each experiment arm's model that failed a leakage check

    @property
    def best_retriever(self) -> str | None:
        return max(self.retriever_ndcg20, key=self.retriever_ndcg20.__getitem__, default=None)


class Decision(BaseModel, frozen=True):
    """The gate's decision. `finalize_run` turns `passed` into `published` or `archived`."""

    outcome: Literal["passed", "rejected", "held"]
    summary: str  # one sentence
    checks: list[Check]


PIN_CANNOT_SCORE = "This code cannot reproduce the pinned model's features, so its last lists stay."
LIVE_CANNOT_SCORE = "The live model is unusable or worse under this code, so its last lists stay."


class PublishPlan(BaseModel, frozen=True):
    """The gate's decision on a model, and whose lists the day should get."""

    card: ModelCard
    evaluation: Evaluation
    decision: Decision
    serving: ModelCard | None  # None leaves the live lists as they are
    live_set_id: int | None  # what was live when this was planned
    notes: list[str] = []
    experiment: ExperimentSettings = ExperimentSettings()


class SinkConnection(BaseModel, frozen=True):
    """Where a sink is and how to log in. Both fields may hold secrets."""

    url: str = Field(repr=False)
    options: dict[str, Any] = Field(default={}, repr=False)  # keyword arguments of the sink's client
