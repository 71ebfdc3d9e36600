"""Settings of the k-fold matrix factorization."""

from typing import Literal

from pydantic import Field

from watchnext.settings.section import Section


class FactorizationSettings(Section):
    solver: Literal["implicit", "icd", "icd_fm"] = Field(
        "icd",
        description="`icd` (coordinate descent), `implicit` (ALS), or `icd_fm`, with tags and uploaders.",
    )
    folds: int = Field(5, ge=2, le=20, description="Fits per day, each blind to its share of (user, video) pairs.")
    factors: int | None = Field(
        None,
        ge=4,
        le=512,
        multiple_of=4,
        description="Length of each video's vector; by default 16 to 64, by log size.",
    )
    iterations: int = Field(
        4, ge=1, le=200, description="Sweeps at the earliest cutoff; a quarter as many continue them at each later one."
    )
    regularization: float = Field(50, gt=0, description="L2 penalty on the vectors.")
    confidence: float = Field(10, ge=1, description="Weight of a user's latest watch, against 1 for an unseen pair.")
    max_users: int | None = Field(
        None, ge=100, description="Most users in each fit, latest first; by default a budget that grows with the log."
    )
