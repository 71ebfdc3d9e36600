import pytest

from tests.support.logs import export, write_source
from tests.support.servers import mariadb_server, mariadb_url  # noqa: F401


@pytest.fixture
def expected_snapshot(tables, tmp_path):
    """Of `tables["events"]` from one Parquet file, on 2024-03-10."""
    source = write_source(tmp_path / "parquet", tables["events"])
    return export(source, tmp_path / "parquet_store", "2024-03-10").snapshot
