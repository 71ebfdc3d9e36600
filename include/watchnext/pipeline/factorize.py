"""Fits one fold of the matrix factorization, at every cutoff of the day."""

from watchnext.model.cutoffs import list_all_cutoffs
from watchnext.model.fitted_pipeline import list_retrievers
from watchnext.model.retrieval.factorization.fitting import fit_fold
from watchnext.pipeline.artifacts import get_fold_key, load_spec_dataset
from watchnext.records import TrainingSpec
from watchnext.storage.store import Store


def factorize(store: Store, spec: TrainingSpec, fold: int) -> None:
    if "factorization" not in list_retrievers(spec.model_settings):
        return
    dataset = load_spec_dataset(store, spec)
    cutoffs = list_all_cutoffs(dataset, spec.model_settings)
    if not all(store.exists(get_fold_key(spec, fold, cutoff)) for cutoff in cutoffs):
        for cutoff, arrays in zip(cutoffs, fit_fold(dataset, spec.model_settings, fold, cutoffs), strict=True):
            store.write_arrays(get_fold_key(spec, fold, cutoff), arrays)
