"""Train the day's ranker and store it with its card."""

from watchnext.model.features import columns
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.choices import fit_ranker
from watchnext.model.ranking.fixed import PopularityRule
from watchnext.model.ranking.protocol import InsufficientDataError, TrainingData
from watchnext.model.training_rows import TrainingRows
from watchnext.numerics.serialization import unpack
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.records import ModelCard, TrainingSpec
from watchnext.storage.store import Store


def train(store: Store, spec: TrainingSpec) -> ModelCard:
    if artifacts.has_model(store, spec.key):
        return artifacts.read_card(store, spec.key)
    name, note = spec.model_settings.ranker, ""
    try:
        ranker, training = fit_ranker(create_training_data(store, spec))
    except InsufficientDataError as lack:
        name, ranker, training = "popularity", PopularityRule(), {}
        note = f"The log is too short to train {spec.model_settings.ranker}, so popularity stands in: {lack}."
    card = ModelCard(
        key=spec.key,
        day=spec.day,
        ranker=name,
        snapshot_id=spec.snapshot_id,
        settings_hash=spec.model_settings.hash,
        code_hash=spec.code_hash,
        feature_version=columns.FEATURE_VERSION,
        recipe=spec.model_settings.model_settings.model_dump(mode="json"),
        trained=ranker.trained,
        note=note,
        training=training,
    )
    artifacts.write_model(store, card, ranker)
    return card


def create_training_data(store: Store, spec: TrainingSpec) -> TrainingData:
    def training_rows() -> TrainingRows:
        if not store.exists(artifacts.get_training_rows_key(spec)):
            days = spec.model_settings.horizon_days
            raise InsufficientDataError(
                f"it must span more than {2 * days} days, {days} for labels and {days} for the holdout"
            )
        return unpack(TrainingRows, store.read_arrays(artifacts.get_training_rows_key(spec)))

    def fitted_pipeline(cutoff: int) -> FittedPipeline:
        if cutoff >= holdout_start:
            ensure_fitted_pipeline(store, spec, "holdout")  # an experiment's arm has none, since it is never evaluated
            return artifacts.read_fitted_pipeline(store, spec, "holdout")
        return FittedPipeline.fit(artifacts.create_fit_context(store, spec, cutoff))

    dataset = artifacts.load_spec_dataset(store, spec)
    holdout_start = dataset.cutoff - spec.model_settings.horizon
    return TrainingData(spec.model_settings, lambda: dataset.truncate(holdout_start), training_rows, fitted_pipeline)


def create_popularity_card(store: Store, spec: TrainingSpec) -> ModelCard:
    """What is served when no model has passed yet."""
    return train(
        store,
        spec.model_copy(update={"model_settings": spec.model_settings.model_copy(update={"ranker": "popularity"})}),
    )
