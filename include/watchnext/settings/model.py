"""The settings that shape a model and its lists. They are stored beside each model."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from watchnext.hashing import compute_digest
from watchnext.settings.catalogue import ENCODED_VIDEO_COLUMNS, Boost, Filter, RowName, RowSettings
from watchnext.settings.factorization import FactorizationSettings
from watchnext.settings.neural import NeuralSettings, TwoTowerSettings
from watchnext.settings.section import Section
from watchnext.settings.side_features import FmSettings, HybridSettings

# What may be shown, and where, is decided by the settings of the day, whichever model ranks.
_DAILY_RULES = {"filters", "boosts", "countries_column", "country_attribute", "exclude_seen", "seen_cooldown_days"}

DEFAULT_QUOTAS = {
    "popular_recent": 20,
    "popular_newcomers": 100,
    "new_uploads": 10,
    "factorization": 200,
    "covisitation": 120,
    "sequence": 30,
    "ease": 150,
    "affinity": 40,
    "embedding": 40,
    "own_history": 200,
}
DEFAULT_FEATURE_GROUPS = (
    "exposure",
    "ease",
    "covisitation",
    "sequence",
    "factorization",
    "tastes",
    "embedding",
    "repeats",
    "ranks",
    "popularity",
    "quality",
    "freshness",
    "activity",
    "profile",
    "duration",
)


class ExposureSettings(Section):
    dimensions: int = Field(32, ge=4, le=256, multiple_of=4, description="Length of each fit's vectors.")
    fits: int | None = Field(
        None, ge=1, le=16, description="Fits from random starts, averaged; by default 3 on a small log, down to 1."
    )
    epochs: int = Field(6, ge=1, le=100, description="Passes over the sampled events.")
    max_events: int | None = Field(
        None, ge=1000, description="Events sampled, by user, for each fit; by default a budget that grows with the log."
    )
    weight: float = Field(0.8, ge=0, le=4, description="How far personal lift moves the prior from popularity.")


class CandidateSettings(Section):
    pool_size: int = Field(200, ge=1, le=5000, description="Videos that the ranker sees per user.")
    shortlist_size: int = Field(
        1000,
        ge=1,
        le=30_000,
        description="Candidates per user that the coarse stage cuts to the pool. Unused without one.",
    )
    quotas: dict[str, NonNegativeInt] = Field(DEFAULT_QUOTAS, description="Videos that each retriever proposes.")
    fill: str = Field("exposure", description="The retriever that proposes a whole pool.")

    @field_validator("quotas")
    @classmethod
    def _keep_other_defaults(cls, quotas: dict[str, int]) -> dict[str, int]:
        return DEFAULT_QUOTAS | quotas


class FeatureSettings(Section):
    groups: tuple[str, ...] = Field(
        DEFAULT_FEATURE_GROUPS,
        min_length=1,
        description="Feature groups that the ranker reads.",
    )
    video_columns: tuple[str, ...] = Field((), description="Further columns of `videos` that the ranker may read.")
    user_columns: tuple[str, ...] = Field(
        ("age", "gender", "country", "language", "device"),
        description="Columns of `users` that models read, where they exist. No other column is exported.",
    )


class TrainingSettings(Section):
    cutoffs: int | None = Field(
        None,
        ge=1,
        le=50,
        description="Label windows before the holdout; by default 1 to 5, by the number of active users.",
    )
    max_users: int | None = Field(
        None, ge=10, description="Users sampled per label window; by default 16,000 over all windows."
    )
    negatives: Literal["pool", "uniform", "popularity", "mixed"] = Field(
        "pool", description="Where negatives come from: `pool`, `uniform`, `popularity` or `mixed`."
    )
    negatives_per_positive: int = Field(30, ge=1, le=1000, description="Negatives kept per watched video.")
    max_trees: int | None = Field(
        None,
        ge=1,
        le=5000,
        description="Most trees; by default 256, or 128 past 100,000 users. Early stopping may keep fewer.",
    )
    leaves: int = Field(16, ge=2, le=64, description="Most leaves per tree.")
    learning_rate: float | None = Field(
        None, gt=0, le=1, description="Step size of each tree; by default 16 / `max_trees`, at most 0.1."
    )
    min_leaf_rows: int = Field(200, ge=1, description="Fewest training rows in a leaf.")
    feature_fraction: float = Field(0.5, gt=0, le=1, description="Share of the features that each tree may use.")
    l2: float = Field(10, ge=0, description="L2 penalty on leaf values.")


class RuleSettings(Section):
    exclude_seen: Literal["all", "qualified", "none"] = Field(
        "all", description="Which earlier events keep a video out of a user's list: `all`, `qualified` or `none`."
    )
    seen_cooldown_days: float = Field(
        0, ge=0, le=36_500, description="Days after which such an exclusion expires; 0 is never."
    )
    filters: tuple[Filter, ...] = Field(
        (), description="Conditions that a video must all pass to be shown. See docs/catalogue.md."
    )
    boosts: tuple[Boost, ...] = Field(
        (), description="Conditions, each with a `factor` that divides the rank of the videos that match."
    )
    max_per_uploader: int = Field(0, ge=0, description="Most videos of one uploader in a list; 0 is no cap.")
    max_per_tag: int = Field(0, ge=0, description="Most videos with one tag in a list; 0 is no cap.")
    fresh_share: float = Field(0, ge=0, le=1, description="Least share of fresh videos, all the way down a list.")
    fresh_days: float = Field(3, gt=0, description="Days for which an upload counts as fresh.")
    exploration_slots: int = Field(
        2, ge=0, le=50, description="Ranks of each list reserved for new uploads with few viewers; 0 is none."
    )
    exploration_interval: int = Field(25, ge=2, le=1000, description="Those ranks are the multiples of this.")
    countries_column: str | None = Field(
        None, description="Column of `videos` listing where each may be shown, as `DE|FR`; empty is everywhere."
    )
    country_attribute: str = Field("country", description="Column of `users` to match against `countries_column`.")


class ModelSettings(Section):
    horizon_days: int = Field(3, ge=1, le=60, description="Length of the holdout and of each label window.")
    ranker: str = Field("lightgbm", description="What orders the pool.")
    objective: Literal["watches", "watch_time", "likes"] = Field(
        "watches", description="What the lists favour and the gate measures: `watches`, `watch_time` or `likes`."
    )
    objective_weight: float | None = Field(
        None,
        ge=0,
        le=10,
        description="How far the objective moves a score; by default up to 2 for `watch_time`, 3 for `likes`.",
    )
    coarse: Literal["none", "two_tower"] = Field("none", description="What cuts a wider recall down to the pool.")
    list_size: int = Field(100, ge=1, le=1000, description="Videos per published list.")
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds every random choice.")
    factorization: FactorizationSettings = FactorizationSettings()
    exposure: ExposureSettings = ExposureSettings()
    candidates: CandidateSettings = CandidateSettings()
    features: FeatureSettings = FeatureSettings()
    training: TrainingSettings = TrainingSettings()
    rules: RuleSettings = RuleSettings()
    rows: dict[RowName, RowSettings] = Field(
        {},
        max_length=50,
        description="A table `[rows.NAME]` for each further list, with `filters`, `size` and `because_you_watched`.",
    )
    fm: FmSettings = FmSettings()
    hybrid: HybridSettings = HybridSettings()
    neural: NeuralSettings = NeuralSettings()
    two_tower: TwoTowerSettings = TwoTowerSettings()
    components: dict[str, dict[str, Any]] = Field(
        {},
        description="A table `[components.NAME]` for each retriever, feature group or plugin with settings of its own.",
    )

    @model_validator(mode="after")
    def _validate_stage_sizes(self) -> Self:
        pool_size, recall_size = self.candidates.pool_size, self.candidates.shortlist_size
        if self.list_size > pool_size:
            raise ValueError(f"list_size ({self.list_size}) must be no larger than candidates.pool_size ({pool_size})")
        if self.coarse != "none" and pool_size > recall_size:
            raise ValueError(
                f"candidates.pool_size ({pool_size}) must be no larger than candidates.shortlist_size ({recall_size})"
            )
        return self

    @property
    def horizon(self) -> int:
        """In seconds."""
        return self.horizon_days * 86_400

    @property
    def model_settings(self) -> "ModelSettings":
        """These settings without what a subclass adds."""
        return ModelSettings(**{name: getattr(self, name) for name in ModelSettings.model_fields})

    @property
    def hash(self) -> str:
        return compute_digest(self.model_settings.model_dump(mode="json"))

    @property
    def daily_rules(self) -> dict[str, Any]:
        """As JSON, the settings that apply to every model that makes lists under these settings."""
        return self.model_dump(mode="json", include={"rules": _DAILY_RULES, "rows": True})

    def with_daily_rules(self, daily_rules: dict[str, Any]) -> "ModelSettings":
        values = self.model_settings.model_dump()
        return ModelSettings.model_validate(values | daily_rules | {"rules": values["rules"] | daily_rules["rules"]})

    @property
    def _conditions(self) -> list[Filter]:
        row_filters = [rule for row in self.rows.values() for rule in row.filters]
        return [*self.rules.filters, *self.rules.boosts, *row_filters]

    @property
    def user_columns(self) -> tuple[str, ...]:
        """Columns of `users` to export."""
        countries = [self.rules.country_attribute] if self.rules.countries_column else []
        filtered = [rule.user_column for rule in self._conditions if rule.user_column]
        return tuple(sorted({*self.features.user_columns, *countries, *filtered}))

    @property
    def extra_video_columns(self) -> tuple[str, ...]:
        """Columns of `videos` to export beyond the standard ones."""
        countries = [self.rules.countries_column] if self.rules.countries_column else []
        filtered = {rule.video_column for rule in self._conditions}.difference(ENCODED_VIDEO_COLUMNS)
        return tuple(sorted({*self.features.video_columns, *countries, *filtered}))
