"""The ranges that components declare for `watchnext tune`. A daily check warns about a value at either end."""

from collections.abc import Mapping
from dataclasses import dataclass

_EDGE_SHARE = 0.03  # of a range's length on the log scale


@dataclass(frozen=True)
class Range:
    """Searched on a log scale, over integers if both ends are integers."""

    low: float
    high: float

    def is_edge(self, value: float) -> bool:
        margin = (self.high / self.low) ** _EDGE_SHARE
        return not self.low * margin < value < self.high / margin


SearchSpace = Mapping[str, Range]  # by the dotted key of a setting
