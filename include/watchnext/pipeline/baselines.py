"""Adds the incumbent's lists and the estimates from randomized impressions to a day's evaluation."""

from watchnext.evaluation.external_lists import IndexedLists
from watchnext.pipeline.evaluate import compute_model_metrics, create_spec_holdout
from watchnext.pipeline.incumbent import read_baseline_lists
from watchnext.pipeline.randomized import estimate_randomized_outcomes
from watchnext.records import INCUMBENT, Evaluation, ModelCard, TrainingSpec
from watchnext.workspace import Workspace


def add_baselines(
    workspace: Workspace, spec: TrainingSpec, card: ModelCard, reference: ModelCard | None, evaluation: Evaluation
) -> Evaluation:
    """Neither affects the verdict."""
    if not evaluation.metrics:
        return evaluation
    store = workspace.store
    systems: dict[str, ModelCard | IndexedLists] = {"model": card}
    if reference:
        systems["reference"] = reference
    if workspace.settings.source.incumbent and (table := read_baseline_lists(store, spec)):
        holdout = create_spec_holdout(store, spec)
        systems[INCUMBENT] = lists = IndexedLists(table, holdout.dataset)
        results = holdout.evaluate_lists(lists.get_lists(holdout.truth.users))
        differences = holdout.compare(compute_model_metrics(store, spec, card, holdout), results)
        fields = {
            "metrics": evaluation.metrics | {INCUMBENT: holdout.summarize(results, evaluation.funnel["catalogue"])},
            "differences": evaluation.differences | {INCUMBENT: differences},
            "incumbent": lists.describe_provenance(holdout.truth.users, holdout.start),
        }
        evaluation = evaluation.model_copy(update=fields)
    return evaluation.model_copy(update={"randomized": estimate_randomized_outcomes(store, spec, systems)})
