"""Fits the retrievers and features at each cutoff: for training, for the holdout and for serving."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from watchnext.model.cutoffs import TRAINING_USERS, list_training_cutoffs
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.choices import get_ranker_class
from watchnext.model.training_rows import TrainingRows, build_training_rows
from watchnext.numerics.parallel import get_cpu_count, parallel_map, use_one_blas_thread
from watchnext.numerics.serialization import pack, unpack
from watchnext.pipeline import artifacts
from watchnext.pipeline.artifacts import Stage
from watchnext.pipeline.factorize import factorize
from watchnext.records import TrainingSpec
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.store import Store

Result = TypeVar("Result")

_MAX_CONCURRENT_EVENTS = 100_000_000  # summed over the fits in one process, each of which takes about 25 bytes an event


def list_cutoffs(store: Store, spec: TrainingSpec) -> list[int]:
    """The cutoffs of the day's fits, latest first, since the latest takes longest."""
    cutoff = artifacts.load_spec_dataset(store, spec).cutoff
    return [cutoff, cutoff - spec.model_settings.horizon, *_list_missing_row_cutoffs(store, spec)]


def fit_at_cutoff(store: Store, spec: TrainingSpec, cutoff: int) -> None:
    """One part of `select_candidates`, which finds it stored."""
    end = artifacts.load_spec_dataset(store, spec).cutoff
    if cutoff >= end - spec.model_settings.horizon:
        ensure_fitted_pipeline(store, spec, "serving" if cutoff == end else "holdout")
    elif cutoff in _list_missing_row_cutoffs(store, spec) and not store.exists(key := _get_window_key(spec, cutoff)):
        _ensure_folds(store, spec)
        store.write_arrays(key, pack(_build_window_rows(store, spec, cutoff)))


def run_fits(store: Store, spec: TrainingSpec, fits: Iterable[Callable[[], Result]]) -> list[Result]:
    """Concurrently, unless the log is large. Then one at a time, and each fit's retrievers share the threads."""
    fits, event_count = list(fits), len(artifacts.load_spec_dataset(store, spec).events)
    if min(len(fits), get_cpu_count()) * event_count > _MAX_CONCURRENT_EVENTS:
        return [fit() for fit in fits]
    return parallel_map(lambda fit: fit(), fits)


def select_candidates(store: Store, spec: TrainingSpec, stages: Sequence[Stage] = ("holdout", "serving")) -> None:
    """Makes whichever fits are missing, and concatenates the label windows' training rows."""
    cutoffs = _list_missing_row_cutoffs(store, spec)

    def load_rows(cutoff: int) -> TrainingRows | None:
        try:
            arrays = store.read_arrays(_get_window_key(spec, cutoff))
        except (FileNotFoundError, CorruptArtifactError):
            return _build_window_rows(store, spec, cutoff)
        return unpack(TrainingRows | None, arrays)

    if cutoffs:
        _ensure_folds(store, spec)
    tasks: list[Callable[[], TrainingRows | None]] = [
        partial(ensure_fitted_pipeline, store, spec, stage) for stage in stages
    ]
    tasks += [partial(load_rows, cutoff) for cutoff in cutoffs]
    if parts := [part for part in run_fits(store, spec, tasks) if part]:
        store.write_arrays(artifacts.get_training_rows_key(spec), pack(TrainingRows.concatenate(parts)))
        for cutoff in cutoffs:
            store.delete(_get_window_key(spec, cutoff))


def ensure_fitted_pipeline(store: Store, spec: TrainingSpec, stage: Stage) -> None:
    if not store.exists(artifacts.get_pipeline_key(spec, stage)):
        _ensure_folds(store, spec)
        use_one_blas_thread()
        cutoff = artifacts.load_spec_dataset(store, spec).cutoff - spec.model_settings.horizon * (stage == "holdout")
        artifacts.write_fitted_pipeline(
            store, spec, stage, FittedPipeline.fit(artifacts.create_fit_context(store, spec, cutoff))
        )


def _list_missing_row_cutoffs(store: Store, spec: TrainingSpec) -> list[int]:
    if not get_ranker_class(spec.model_settings.ranker).uses_training_rows or store.exists(
        artifacts.get_training_rows_key(spec)
    ):
        return []
    return list_training_cutoffs(artifacts.load_spec_dataset(store, spec), spec.model_settings)


def _get_window_key(spec: TrainingSpec, cutoff: int) -> str:
    return f"{artifacts.get_training_rows_key(spec).removesuffix('.npz')}-{cutoff}.npz"


def _build_window_rows(store: Store, spec: TrainingSpec, cutoff: int) -> TrainingRows | None:
    dataset, settings = artifacts.load_spec_dataset(store, spec), spec.model_settings
    context = artifacts.create_fit_context(store, spec, cutoff)
    if not len(context.eligible):
        return None
    max_users = settings.training.max_users or TRAINING_USERS // len(list_training_cutoffs(dataset, settings))
    return build_training_rows(FittedPipeline.fit(context), dataset, settings, max_users)


def _ensure_folds(store: Store, spec: TrainingSpec) -> None:
    """They are missing for a model with settings of its own, such as the live one or an experiment's arm."""
    parallel_map(partial(factorize, store, spec), range(spec.model_settings.factorization.folds))
