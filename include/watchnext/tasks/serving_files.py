"""Rebuilds the working files that instant ranking reads, after an erasure or a deploy. The server never writes them."""

import logging

from watchnext.errors import WatchnextError, describe_outage
from watchnext.records import INCUMBENT, ModelCard
from watchnext.registry import experiments
from watchnext.tasks import stages
from watchnext.workspace import Workspace

logger = logging.getLogger(__name__)


def restore_serving_files(workspace: Workspace) -> None:
    """For each live set whose model this code can score. Costs one fit of the retrievers if its files are missing."""
    stages.leases.finish_erasure(workspace)  # deletes the stale files of expired leases
    with workspace.registry.read() as db:
        live_sets = experiments.get_live_sets(db).values()
        cards = [(served, ModelCard.model_validate(served.card)) for served in live_sets]
        specs = [
            stages.served_model.build_serving_spec(db, served, card)
            for served, card in cards
            if card.ranker != INCUMBENT and stages.compatibility.can_reproduce(card)
        ]
    for spec in specs:
        if not stages.served_model.has_serving_files(workspace.store, spec):
            logger.info("Rebuilding the working files of %s for instant ranking.", spec.day)
            with stages.leases.hold_lease(workspace, spec.day):
                stages.loading.load_dataset(workspace.store, spec.day, spec.snapshot_id)
                stages.fit_retrievers.ensure_fitted_pipeline(workspace.store, spec, "serving")


def try_restore_serving_files(workspace: Workspace) -> None:
    """Follows a change that has already succeeded, so an outage is only logged."""
    try:
        restore_serving_files(workspace)
    except Exception as error:
        if not (cause := str(error) if isinstance(error, WatchnextError) else describe_outage(error)):
            raise
        logger.warning("The working files for instant ranking were not rebuilt; `watchnext cleanup` retries. %s", cause)
