"""The dispatcher through which tasks call numeric code: `stages.train` imports that stage on first use.

DAG parsing, `watchnext status` and an Airflow that runs its tasks in `operations.python` therefore load no numeric
library. To add a stage, list it in both places below.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from watchnext.checks import data as data_checks
    from watchnext.data.snapshots import erasure as snapshot_erasure
    from watchnext.data.snapshots import loading, segment_cache
    from watchnext.data.sources import assignments as source_assignments
    from watchnext.data.sources import completeness
    from watchnext.delivery import mlflow_logging, sinks
    from watchnext.experiments import assignment as arm_assignment
    from watchnext.numerics import parallel
    from watchnext.pipeline import (
        analyze_experiment,
        artifacts,
        compatibility,
        decide,
        ensure_model,
        evaluate,
        explain,
        export,
        factorize,
        fit_retrievers,
        incumbent,
        leases,
        list_length,
        realized_quality,
        refresh,
        replay,
        score,
        served_model,
        train,
        validate,
    )
    from watchnext.registry import bulk, refreshes

STAGE_MODULES = {
    "analyze_experiment": "watchnext.pipeline.analyze_experiment",
    "arm_assignment": "watchnext.experiments.assignment",
    "artifacts": "watchnext.pipeline.artifacts",
    "bulk": "watchnext.registry.bulk",
    "compatibility": "watchnext.pipeline.compatibility",
    "completeness": "watchnext.data.sources.completeness",
    "data_checks": "watchnext.checks.data",
    "decide": "watchnext.pipeline.decide",
    "ensure_model": "watchnext.pipeline.ensure_model",
    "evaluate": "watchnext.pipeline.evaluate",
    "explain": "watchnext.pipeline.explain",
    "export": "watchnext.pipeline.export",
    "factorize": "watchnext.pipeline.factorize",
    "fit_retrievers": "watchnext.pipeline.fit_retrievers",
    "incumbent": "watchnext.pipeline.incumbent",
    "leases": "watchnext.pipeline.leases",
    "list_length": "watchnext.pipeline.list_length",
    "loading": "watchnext.data.snapshots.loading",
    "mlflow_logging": "watchnext.delivery.mlflow_logging",
    "parallel": "watchnext.numerics.parallel",
    "realized_quality": "watchnext.pipeline.realized_quality",
    "refresh": "watchnext.pipeline.refresh",
    "refreshes": "watchnext.registry.refreshes",
    "replay": "watchnext.pipeline.replay",
    "score": "watchnext.pipeline.score",
    "segment_cache": "watchnext.data.snapshots.segment_cache",
    "served_model": "watchnext.pipeline.served_model",
    "sinks": "watchnext.delivery.sinks",
    "snapshot_erasure": "watchnext.data.snapshots.erasure",
    "source_assignments": "watchnext.data.sources.assignments",
    "train": "watchnext.pipeline.train",
    "validate": "watchnext.pipeline.validate",
}


def load_stage(name: str) -> ModuleType:
    if name not in STAGE_MODULES:
        raise AttributeError(f"There is no stage {name!r}. Add it to STAGE_MODULES.")
    return import_module(STAGE_MODULES[name])


if not TYPE_CHECKING:  # mypy would otherwise accept any attribute
    __getattr__ = load_stage
