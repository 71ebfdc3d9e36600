"""Runs every stage up to training in one process, for jobs outside the DAG's main path: replays and experiment arms."""

from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline, select_candidates
from watchnext.pipeline.train import train
from watchnext.records import ModelCard, TrainingSpec
from watchnext.storage.store import Store


def ensure_model(store: Store, spec: TrainingSpec) -> ModelCard:
    """Afterwards the model can be evaluated and checked. Stored stages are reused."""
    ensure_fitted_pipeline(store, spec, "holdout")  # also fits the folds, which the training rows need
    select_candidates(store, spec, stages=())
    return train(store, spec)
