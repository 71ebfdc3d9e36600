"""Delivers the served lists to the configured sinks, and finished runs to MLflow."""

from watchnext.records import SinkConnection, TrainingSpec
from watchnext.tasks import stages
from watchnext.workspace import Workspace


def deliver_lists(workspace: Workspace, name: str, connection: SinkConnection | None, force: bool) -> bool:
    """Returns False if the sink `name` was current."""
    return stages.sinks.update_sink(workspace, name, connection, force)


def log_to_mlflow(workspace: Workspace, spec: TrainingSpec) -> str:
    """Returns the MLflow run id."""
    return stages.mlflow_logging.log_run(workspace, spec)
