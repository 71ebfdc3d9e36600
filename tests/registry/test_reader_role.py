import re
import uuid

import pytest
import sqlalchemy as sa

from tests.support.registry import get_day, publish
from watchnext.registry.database import Registry


def test_documented_reader_role_reads_only_the_view(postgres_url, request):
    page, role = (request.config.rootpath / "docs/serving.md").read_text(), f"reader_{uuid.uuid4().hex}"
    query, grants = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    registry = Registry(postgres_url, "default")
    publish(registry, 1)
    with registry.engine.connect() as connection:  # never committed, so the server keeps no role
        connection.exec_driver_sql(f"{grants.replace('feed_reader', role)} SET LOCAL ROLE {role}")
        own, fallback = (connection.execute(sa.text(query), {"user_id": user}).one() for user in ("ann", "stranger"))
        assert own == (["m1d1-b", "m1d1-c"], get_day(1), 1)
        assert fallback == (["m1d1-a", "m1d1-b"], get_day(1), 1)
        for statement in ("SELECT * FROM watchnext.audit", "DELETE FROM watchnext.live"):
            with pytest.raises(sa.exc.DBAPIError, match="permission denied"), connection.begin_nested():
                connection.exec_driver_sql(statement)
    registry.engine.dispose()
