"""Settings of the neural fine ranker and of the two-tower coarse stage."""

from typing import Literal

from pydantic import Field

from watchnext.settings.section import Section


class HeadWeights(Section):
    """Each adds its weight times the head's standardised prediction to the score."""

    like: float = Field(0, ge=-100, le=100, description="Above zero, favours videos that the user may like.")
    dislike: float = Field(0, ge=-100, le=100, description="Below zero, avoids videos that the user may dislike.")
    watch_time: float = Field(0, ge=-100, le=100, description="Above zero, favours longer expected watches.")


class NeuralSettings(Section):
    bins: int = Field(16, ge=1, le=64, description="Piecewise-linear bins per feature; 1 is plain scaling.")
    cross: Literal["dcdn", "dcn", "none"] = Field(
        "dcdn", description="`dcdn` multiplies and divides features, `dcn` only multiplies, `none` does neither."
    )
    attention: bool = Field(True, description="Heterogeneous attention before the heads, or else dense layers.")
    width: int = Field(16, ge=4, le=256, multiple_of=2, description="Length of each token.")
    watch_time_loss: Literal["hegm", "squared"] = Field(
        "hegm", description="`hegm` fits a mixture of a skip and Gaussians by likelihood; `squared` fits the mean."
    )
    gaussians: int = Field(3, ge=1, le=16, description="Gaussians in the watch-time mixture.")
    collapse_guard: float = Field(0.1, ge=0, le=10, description="Penalty on Gaussians that grow too narrow or wide.")
    epochs: int = Field(8, ge=1, le=100, description="Passes over the watches in the training pools.")
    learning_rate: float = Field(0.01, gt=0, le=0.05, description="Adam's largest step size.")
    shrinkage: float = Field(3.0, ge=0, le=1000, description="Penalty on how far the deep layers move the order.")
    weight_decay: float = Field(1.0, ge=0, le=30, description="How fast weights shrink, relative to the step size.")


class TwoTowerSettings(Section):
    training: Literal["cascade", "distillation", "watches"] = Field(
        "cascade",
        description="Learn from the fine ranker (`cascade`), from `watches` alone, or from both (`distillation`).",
    )
    start: Literal["prior", "popularity"] = Field(
        "prior", description="The score that the towers add to: the personal `prior`, or `popularity`."
    )
    embedding_size: int = Field(32, ge=4, le=512, description="Length of each id's, uploader's and tag's embedding.")
    width: int = Field(64, ge=4, le=2048, description="Units in each of a tower's two hidden layers.")
    output_size: int = Field(32, ge=4, le=512, multiple_of=4, description="Length of user and video vectors.")
    max_pairs: int = Field(4_000_000, ge=1, le=10**8, description="Users × shortlist videos sampled for training.")
    epochs: int = Field(10, ge=1, le=200, description="Passes over those users.")
    learning_rate: float = Field(0.05, gt=0, le=1, description="Step size of FTRL and AdaGrad.")
    sparsity: float = Field(1.0, ge=0, le=100, description="FTRL's penalty that zeroes embeddings; 0 is AdaGrad.")
