"""The refresh DAG, with Airflow's task runner."""


def test_refresh_dag_publishes_later_events_once(feed):
    feed.configure("operations.refresh_minutes=60")
    before = feed.lists()
    assert feed.dag("refresh")[0].states == {"refresh": "success"}
    assert feed.lists() != before
    assert feed.dag("refresh")[0].states == {"refresh": "skipped"}
