import json
import shutil
import subprocess
import sys

from tests.support.airflow import PROJECT
from watchnext.orchestration.local import LocalAirflow

PARSE = """
import json, sys
from airflow.dag_processing.dagbag import DagBag

connections = []
sys.addaudithook(lambda event, _: event in ("sqlite3.connect", "socket.connect") and connections.append(event))
daily_bag = DagBag(sys.argv[1])
assert daily_bag.dags and "watchnext.registry" not in sys.modules
bag = DagBag()
assert all(dag.disable_bundle_versioning for dag in bag.dags.values())
documented = {dag.dag_id: all(part.doc_md for part in (dag, *dag.tasks)) for dag in bag.dags.values()}
print(json.dumps([bag.import_errors, documented, connections, list(sys.modules)]))
"""


def test_dag_parsing_creates_dags_per_feed_without_numeric_imports_or_connections(tmp_path):
    feeds = shutil.copytree(PROJECT / "dags", tmp_path / "dags") / "watchnext_feeds"
    feeds.mkdir()
    (feeds / "main.toml").write_text("")
    (feeds / "kids.toml").write_text('feed = "kids"\ntimezone = "Asia/Tokyo"')
    variables = {"WATCHNEXT_HOME": str(tmp_path / "home"), "WATCHNEXT_DATABASE_URL": ""}
    environment = LocalAirflow(tmp_path / "airflow", tmp_path, variables=variables).environment
    command = [sys.executable, "-c", PARSE, feeds.with_name("watchnext_daily.py")]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout

    errors, documented, connections, modules = json.loads(output.splitlines()[-1])
    assert errors == {}
    assert {"watchnext_daily", "watchnext_daily_kids", "watchnext_promote_kids"} <= set(documented)
    assert all(documented.values()), documented
    assert not connections and not (tmp_path / "home").exists()
    assert not {"pandas", "lightgbm", "numba", "pyarrow", "implicit", "jax", "optuna"} & set(modules)
