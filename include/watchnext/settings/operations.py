"""Scheduling, alerts and retention."""

from pydantic import Field

from watchnext.settings.section import Section


class AlertSettings(Section):
    webhook_connection_id: str | None = Field(
        None, description='Airflow HTTP connection that is sent each alert as JSON, with its message under "text".'
    )
    email_to: tuple[str, ...] = Field((), description="Addresses that are mailed each alert.")
    email_connection_id: str = Field("smtp_default", description="Airflow SMTP connection that sends the mail.")
    deadline_hours: float = Field(
        6, gt=0, le=720, description="Alert when a day has no verdict this long after it ended."
    )
    stale_hours: float = Field(
        36, gt=0, le=8760, description="Alert when the newest events behind the live lists are older than this."
    )
    pin_days: float = Field(3, gt=0, le=365, description="Alert when a model has been pinned for longer than this.")
    sink_lag_minutes: float = Field(
        30, gt=0, le=43_200, description="Alert when a sink has lagged behind the served lists for longer than this."
    )

    @property
    def channels(self) -> list[str]:
        return [name for name, used in (("webhook", self.webhook_connection_id), ("mail", self.email_to)) if used]


class RetentionSettings(Section):
    list_sets: int = Field(3, ge=1, description="Sets of lists kept, the live one included, and the rollback target.")
    work_days: int = Field(2, ge=1, le=36_500, description="Days of working files kept for reruns.")
    snapshot_days: int = Field(14, ge=1, le=36_500, description="Days of snapshots kept.")
    model_days: int = Field(60, ge=1, le=36_500, description="Days of models' files kept, to roll back or promote.")
    run_days: int = Field(400, ge=1, le=36_500, description="Days of verdicts, checks and metrics kept.")
    in_use_hours: float = Field(
        24, ge=0, le=8760, description="How long an unfinished run, or anything just written, counts as in use."
    )


class OperationsSettings(Section):
    wait_hours: float = Field(
        20, gt=0, le=720, description="How long a run waits for its day to be complete before it fails."
    )
    poll_seconds: float = Field(300, ge=1, le=86_400, description="Interval between completeness checks of the source.")
    retries: int = Field(3, ge=0, le=20, description="Retries of a task after a transient failure.")
    retry_seconds: float = Field(60, ge=0, le=86_400, description="Time before the first retry; it doubles each time.")
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Threads of each task. By default the CPUs that affinity and the cgroup's quota allow.",
    )
    users_per_shard: int = Field(250_000, ge=1, description="Users scored by one task.")
    delivery_minutes: float = Field(
        5, ge=1, le=1440, description="Interval at which the deliver DAG checks for changes that no DAG announced."
    )
    refresh_minutes: float | None = Field(
        None, ge=1, le=1440, description="Interval of the refresh DAG, such as 60. Without it there is no such DAG."
    )
    accept_days: int = Field(7, ge=1, le=60, description="Days for which an accepted data check stays accepted.")
    python: str | None = Field(
        None, description="Absolute path of an interpreter that runs the DAGs' tasks, instead of Airflow's own."
    )
    alerts: AlertSettings = AlertSettings()
    retention: RetentionSettings = RetentionSettings()
