"""Every address that a page can point to."""

from dataclasses import dataclass
from datetime import date
from urllib.parse import quote, urlencode

PREFIX = "/watchnext"


@dataclass(frozen=True)
class Links:
    airflow: str  # the path that Airflow is served under; empty at the root
    feed: str
    dags: dict[str, str]  # this feed's DAG ids, by kind
    feeds: list[str]  # all that the visitor may read

    def get_overview_url(self, feed: str | None = None) -> str:
        return f"{self.airflow}{PREFIX}/feeds/{feed or self.feed}"

    def get_page_url(self, name: str, **query: object) -> str:
        encoded = urlencode({key: value for key, value in query.items() if value is not None}, doseq=True)
        return f"{self.get_overview_url()}/{name}" + (f"?{encoded}" if encoded else "")

    def get_run_url(self, day: date, key: str | None = None) -> str:
        return self.get_page_url("run", day=day, key=key)

    def get_form_url(self, action: str, **fields: object) -> str:
        return self.get_page_url("form", action=action, **fields)

    def get_dag_url(self, kind: str) -> str:
        return f"{self.airflow}/dags/{self.dags[kind]}"

    def get_dag_run_url(self, dag_run_id: str, task_id: str | None = None) -> str:
        return f"{self.get_dag_url('daily')}/runs/{quote(dag_run_id, safe='')}" + (
            f"/tasks/{task_id}" if task_id else ""
        )

    def get_dag_api_url(self, kind: str) -> str:
        return f"{self.airflow}/api/v2/dags/{self.dags[kind]}"
