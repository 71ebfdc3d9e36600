"""Logs a finished run to MLflow: settings as parameters, holdout metrics, the report and the model's files."""

import tempfile
import time
from pathlib import Path

from watchnext.errors import WatchnextError
from watchnext.extras import require_extra
from watchnext.pipeline.artifacts import read_model_files
from watchnext.records import TrainingSpec
from watchnext.redaction import redact_secrets
from watchnext.reporting.metrics import collect_run_gauges
from watchnext.reporting.report import Report, read_report
from watchnext.settings import flatten_settings
from watchnext.workspace import Workspace

_UNLOGGED_GAUGES = ("verdict", "run_finished_timestamp_seconds")


def log_run(workspace: Workspace, spec: TrainingSpec) -> str:
    """Returns the MLflow run id. Repeating it for the same job updates that MLflow run."""
    require_extra("mlflow", "mlflow", "The setting mlflow.tracking_uri")
    from mlflow import MlflowException

    try:
        return _log_report(workspace, spec, read_report(workspace, spec))
    except MlflowException as error:
        message = f"The run of {spec.day} has its verdict, but was not logged to MLflow: {redact_secrets(str(error))}"
        raise WatchnextError(f"{message} Check mlflow.tracking_uri, then repeat it.") from None


def _log_report(workspace: Workspace, spec: TrainingSpec, report: Report) -> str:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag

    settings = workspace.settings
    client, name = (
        MlflowClient(settings.mlflow.tracking_uri),
        settings.mlflow.experiment or f"watchnext-{settings.feed}",
    )
    experiment = client.get_experiment_by_name(name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    run_key = f"{settings.feed}/{spec.key}"
    existing_runs = client.search_runs([experiment_id], f"tags.watchnext_run = '{run_key}'")
    run = (
        existing_runs[0]
        if existing_runs
        else client.create_run(experiment_id, None, {"watchnext_run": run_key}, str(spec.day))
    )
    run_id, timestamp = run.info.run_id, int(time.time() * 1000)

    tags = report.model_dump(include={"feed", "day", "verdict", "version"})
    tags |= report.lineage.model_dump(include={"snapshot_id", "settings_hash", "code_hash"})
    metrics = [
        Metric(".".join([gauge.name, *(value for _, value in gauge.labels)]), gauge.value, timestamp, 0)
        for gauge in collect_run_gauges(report)
        if gauge.name not in _UNLOGGED_GAUGES
    ]
    parameters = [
        Param(key, str(value)) for key, value in flatten_settings(spec.model_settings.model_dump(mode="json"))
    ]
    client.log_batch(run_id, metrics, parameters, [RunTag(key, str(value)) for key, value in tags.items()])

    files = {"report.json": report.model_dump_json(indent=1).encode()}
    if report.model:
        files["model/card.json"] = report.model.model_dump_json(indent=1).encode()
        files |= {f"model/{name}": data for name, data in read_model_files(workspace.store, report.model).items()}
    with tempfile.TemporaryDirectory() as directory:
        for relative_path, data in files.items():
            (path := Path(directory, relative_path)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        client.log_artifacts(run_id, directory)
    client.set_terminated(run_id)
    return run_id
