"""Reads an experiment's assignments that another system has made."""

import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TEXT
from watchnext.data.snapshots.erased_rows import drop_user_rows, find_erased_ids
from watchnext.data.sources.base import open_source
from watchnext.data.sources.engine import quote_text
from watchnext.data.sources.rejections import MALFORMED_LINE
from watchnext.data.sources.tables import stage_table
from watchnext.erased_users import ErasedUsers
from watchnext.errors import InputError
from watchnext.settings import Settings


def read_assignments(location: str, settings: Settings, erased_users: ErasedUsers) -> pa.Table:
    """One row of `user_id` and `arm` for each user. A column `experiment`, if there is one, selects the rows."""
    experiment, table = settings.experiment, pa.schema({"user_id": TEXT, "arm": TEXT}).empty_table()
    with open_source(location, settings) as source:
        staged = stage_table(source.engine, source.specs["assignments"], source.read_table("assignments"), settings)
        for rejection in staged.list_rejections():
            if rejection.reason == MALFORMED_LINE:
                raise InputError(f"{rejection.samples[0]}. Correct it, since a lost assignment skews the split.")
        if staged.columns:
            selected = f"experiment = {quote_text(str(experiment.name))}" if "experiment" in staged.columns else "true"
            table = staged.fetch(
                f"SELECT DISTINCT user_id, arm FROM {staged.name} WHERE rejection IS NULL AND {selected} ORDER BY ALL"
            )
    if unknown := sorted(set(pc.unique(table["arm"]).to_pylist()) - set(experiment.arms)):
        raise InputError(
            f"The assignments name the arm {unknown[0][:60]!r}, but experiment.arms has {', '.join(experiment.arms)}. "
            "Use the same names in both."
        )
    if repeated_count := len(table) - pc.count_distinct(table["user_id"]).as_py():
        raise InputError(f"The assignments put {repeated_count:,} user(s) in more than one arm. Give each user one.")
    return drop_user_rows(table, find_erased_ids([table], erased_users))
