"""An Airflow plugin that stalls the feed `stalled` once, in the middle of writing a shard, and says where."""

import os
import time
from pathlib import Path

from watchnext.storage.store import Store

_write = Store.write


def _write_and_stall(store, key, fill):
    marker = Path(os.environ["STALL_MARKER"])

    def fill_and_stall(file):
        fill(file)
        marker.symlink_to(os.environ["AIRFLOW_HOME"])
        time.sleep(3600)

    is_due = store.root.endswith("/stalled") and "/1-of-" in key and not marker.exists()
    _write(store, key, fill_and_stall if is_due else fill)


Store.write = _write_and_stall
