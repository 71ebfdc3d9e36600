"""Measures the length of the lists that a model would publish, on a sample of users."""

import numpy as np

from watchnext.checks.model.lists import check_list_length
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.retrieval.generator import CandidateBatch
from watchnext.model.retrieval.popularity import take_first_eligible
from watchnext.numerics.kernels import sample
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.records import Check, ModelCard, TrainingSpec
from watchnext.storage.store import Store

_SAMPLE_SIZE = 200


def run_list_length_check(store: Store, spec: TrainingSpec, card: ModelCard, reference: ModelCard | None) -> Check:
    """Only warns if `reference` has the same rules, since holding `card` would not make the lists longer."""
    scoring_spec = artifacts.build_model_spec(card, spec)
    ensure_fitted_pipeline(store, scoring_spec, "serving")
    dataset, fitted_pipeline = (
        artifacts.load_spec_dataset(store, scoring_spec),
        artifacts.read_fitted_pipeline(store, scoring_spec, "serving"),
    )
    scorer = artifacts.read_ranker(store, card).create_scorer(fitted_pipeline)
    users = sample(np.arange(len(dataset.users)), dataset.users.hashes, _SAMPLE_SIZE, dataset.cutoff)
    batches = [
        fitted_pipeline.create_batch(UserBatch.create_anonymous(dataset)),
        fitted_pipeline.create_batch(UserBatch.from_indices(dataset, users)),
    ]
    lengths = np.concatenate(
        [(fitted_pipeline.rules.build_lists(batch, *scorer(batch)) >= 0).sum(axis=1) for batch in batches]
    )
    available_counts = np.concatenate(
        [(_list_available(batch, spec.model_settings.list_size) >= 0).sum(axis=1) for batch in batches]
    )
    has_new_rules = reference is None or reference.recipe.get("rules") != card.recipe["rules"]
    return check_list_length(lengths, available_counts, spec.model_settings.list_size, is_blocking=has_new_rules)


def _list_available(batch: CandidateBatch, list_size: int) -> Array:
    return take_first_eligible(batch.query.eligibility, batch.generator.by_popularity, list_size)
