"""Thresholds of the checks and the gate. docs/checks.md gives the reasons for the defaults."""

from typing import Any

from pydantic import Field

from watchnext.settings.section import Section


class CheckSettings(Section):
    noise_floor: float = Field(0.005, ge=0, le=1, description="A move in NDCG@20 smaller than this is noise.")
    max_floor_share: float = Field(
        0.15, gt=0, le=1, description="Where NDCG@20 is tiny, the floor shrinks to this share of the baseline's."
    )
    max_jump: float = Field(1.2, gt=1, description="Largest NDCG@20, as a multiple of the live model's.")
    max_first_ndcg: float = Field(
        0.8, gt=0, le=1, description="A first model that triples popularity's NDCG@20 warns above this."
    )
    max_lift_rise: float = Field(1.5, gt=1, description="Largest lift over popularity, as a multiple of the usual.")
    max_creep: float = Field(1.3, gt=1, description="Largest product of the gains from the trailing days' changes.")
    max_feature_share: float = Field(
        0.25, gt=0, le=1, description="Largest share of the decisions for an added feature."
    )
    max_feature_auc: float = Field(0.98, gt=0.5, le=1, description="Largest AUC of one feature alone.")
    max_feature_precision: float = Field(
        0.9, gt=0, le=1, description="Largest share of watches among the rows where an added feature is most extreme."
    )
    max_feature_gap: float = Field(0.1, gt=0, le=1, description="Largest fall in a feature's AUC on the holdout.")
    max_foresight: float = Field(
        0.6, gt=0, le=1, description="Largest partial correlation of a catalogue column with later watches."
    )
    max_counter_foresight: float = Field(
        0.22, gt=0, le=1, description="The same for a column whose name or values show it to be a count of views."
    )
    max_user_foresight: float = Field(
        1.5, gt=1, description="Largest agreement among users who share a value, as a multiple of the expected one."
    )
    max_tied_share: float = Field(0.25, gt=0, le=1, description="Largest share of ties among each user's best 20.")
    min_trees: int = Field(10, ge=1, description="Fewest trees that a sound stopping rule should keep.")
    min_pool_coverage: float = Field(
        0.8, ge=0, le=1, description="Least coverage, as a share of the popularity pool's and of the usual."
    )
    min_personal_share: float = Field(
        0.02, ge=0, le=1, description="Least share of the variance in scores that depends on the user."
    )
    max_list_overlap: float = Field(0.8, gt=0, le=1, description="Largest share of a top 20 that two users share.")
    max_list_churn: float = Field(0.7, gt=0, le=1, description="Largest share of a top 20 that a new model replaces.")
    plugins: dict[str, dict[str, Any]] = Field(
        {}, description="A table `[checks.plugins.NAME]` for each installed check with settings of its own."
    )
