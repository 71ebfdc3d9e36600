"""Measure the day's model on the holdout, beside the baselines and the reference, on the same users."""

from dataclasses import replace
from typing import Any

from watchnext.evaluation.funnel import measure_stage_microseconds, measure_stage_recall
from watchnext.evaluation.holdout import Holdout, PerUserMetrics
from watchnext.evaluation.recall import create_retriever_scorer, measure_recall
from watchnext.model.fitted_pipeline import BASELINES, FittedPipeline
from watchnext.model.ranking.choices import get_ranker_class
from watchnext.model.ranking.protocol import PreRankedModel, Scorer
from watchnext.numerics.serialization import pack, unpack
from watchnext.pipeline import artifacts
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline
from watchnext.records import Evaluation, ModelCard, TrainingSpec
from watchnext.storage.store import Store


def evaluate(store: Store, spec: TrainingSpec, card: ModelCard, reference: ModelCard | None) -> Evaluation:
    key = f"{spec.directory}/evaluation-{reference.key if reference else 'first'}.json"
    if not store.exists(key):
        store.write_json(key, _evaluate(store, spec, card, reference).model_dump(mode="json"))
    return Evaluation.model_validate(store.read_json(key))


def create_spec_holdout(store: Store, spec: TrainingSpec) -> Holdout:
    return Holdout.create(artifacts.load_spec_dataset(store, spec), spec.model_settings)


def compute_model_metrics(store: Store, spec: TrainingSpec, card: ModelCard, holdout: Holdout) -> PerUserMetrics:
    """Any reproducible model on the job's holdout, under its own settings but for the holdout's length."""
    key = artifacts.get_metrics_key(spec, card.key)
    if not store.exists(key):
        own = _build_holdout_spec(card, spec)
        ensure_fitted_pipeline(store, own, "holdout")
        pipeline = artifacts.read_fitted_pipeline(store, own, "holdout")
        # Components read user attributes by position.
        if own.model_settings.user_columns != spec.model_settings.user_columns:
            holdout = replace(holdout, dataset=artifacts.load_spec_dataset(store, own))
        scorer = artifacts.read_ranker(store, card).create_scorer(pipeline)
        store.write_arrays(key, pack(holdout.evaluate(pipeline, scorer)))
    return unpack(PerUserMetrics, store.read_arrays(key))


def _build_holdout_spec(card: ModelCard, spec: TrainingSpec) -> TrainingSpec:
    own = artifacts.build_model_spec(card, spec)
    settings = own.model_settings.model_copy(update={"horizon_days": spec.model_settings.horizon_days})
    return own.model_copy(update={"model_settings": settings})


def _evaluate_in_one_pass(
    store: Store,
    spec: TrainingSpec,
    holdout: Holdout,
    pipeline: FittedPipeline,
    scorers: dict[str, Scorer],
    cards: list[ModelCard],
) -> dict[str, PerUserMetrics]:
    """The results of `scorers`. Also stores those of each of `cards` whose settings give the same `pipeline`."""
    pipeline_key, model_scorers = artifacts.get_pipeline_key(spec, "holdout"), {}
    for card in cards:
        key = artifacts.get_metrics_key(spec, card.key)
        # The pipeline's key covers the settings that determine `user_columns`.
        if (
            not store.exists(key)
            and artifacts.get_pipeline_key(_build_holdout_spec(card, spec), "holdout") == pipeline_key
        ):
            model_scorers[key] = artifacts.read_ranker(store, card).create_scorer(pipeline)
    results = holdout.evaluate_all(pipeline, model_scorers | scorers)
    for key in model_scorers:
        store.write_arrays(key, pack(results.pop(key)))
    return results


def _evaluate(store: Store, spec: TrainingSpec, card: ModelCard, reference: ModelCard | None) -> Evaluation:
    holdout, pipeline = create_spec_holdout(store, spec), artifacts.read_fitted_pipeline(store, spec, "holdout")
    catalogue_size = len(pipeline.generator.by_popularity)
    is_measurable = len(holdout.truth) and catalogue_size
    evaluation = Evaluation(
        holdout_start=holdout.start,
        holdout_end=holdout.dataset.cutoff,
        reference_key=reference.key if reference else None,
        excluded_share=holdout.truth.excluded_share,
        data_shares=pipeline.data_shares,
        **(measure_recall(holdout, pipeline) if is_measurable else {"funnel": {"catalogue": catalogue_size}}),
    )
    if not is_measurable:
        # A fixed rule has no measured quality to protect, so the first-run rules apply.
        return evaluation if reference and reference.trained else evaluation.model_copy(update={"reference_key": None})
    scorers = {name: get_ranker_class(name)().create_scorer(pipeline) for name in BASELINES}
    scorers["best_retriever"] = create_retriever_scorer(evaluation.best_retriever or BASELINES["popularity"])
    if "own_history" in pipeline.generator.quotas:
        scorers["own_history"] = create_retriever_scorer("own_history")
    cards = [card, reference] if reference else [card]
    baselines = _evaluate_in_one_pass(store, spec, holdout, pipeline, scorers, cards)
    model = compute_model_metrics(store, spec, card, holdout)
    if reference:
        baselines["reference"] = compute_model_metrics(store, spec, reference, holdout)
    fields: dict[str, Any] = {
        "metrics": {
            name: holdout.summarize(results, catalogue_size) for name, results in {"model": model, **baselines}.items()
        },
        "differences": {name: holdout.compare(model, results) for name, results in baselines.items()},
    }
    top_recall = float((holdout.truth.to_relevance_mask(model.top20).sum(axis=1) / holdout.truth.counts).mean())
    fields["coverage"] = evaluation.coverage | {"top_20": top_recall}
    if isinstance(ranker := artifacts.read_ranker(store, card), PreRankedModel):
        recall_size, funnel = spec.model_settings.candidates.shortlist_size, evaluation.funnel
        fields["coverage"] |= measure_stage_recall(holdout, pipeline, ranker, recall_size)
        fields["stage_microseconds"] = measure_stage_microseconds(holdout, pipeline, ranker, recall_size)
        stages = {"recall": min(recall_size, catalogue_size), "coarse": funnel["pool"], "top 20": funnel["top 20"]}
        fields["funnel"] = {"catalogue": catalogue_size, **stages}
    return evaluation.model_copy(update=fields)
