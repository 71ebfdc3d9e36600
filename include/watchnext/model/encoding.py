"""Videos and users as small fixed-width tables of categories, in which -1 is padding."""

import numpy as np

from watchnext.dataset.interactions import Categories, Dataset, Videos
from watchnext.numerics.types import Array

MAX_TAGS = 6
DURATION_EDGES = np.array([8, 12, 18, 25, 33, 45, 65, 90, 130, 200, 300, 600, 1200, 2400, 4800.0])
_MAX_ATTRIBUTE_VALUES = 250
_NUMBER_BUCKETS = 10


def build_tag_table(videos: Videos, reference_videos: Array) -> Array:
    """Videos × up to MAX_TAGS: each video's tags that are most frequent in `reference_videos`. Others are dropped."""
    owner = np.repeat(np.arange(len(videos)), np.diff(videos.tag_starts))
    is_reference = np.zeros(len(videos), bool)
    is_reference[reference_videos] = True
    frequency = np.bincount(videos.tags[is_reference[owner]], minlength=len(videos.tag_names))[videos.tags]
    order = np.lexsort((videos.tags, -frequency, owner))
    column = np.arange(len(owner)) - videos.tag_starts[owner]
    is_kept = (column < MAX_TAGS) & (frequency[order] > 0)
    table = np.full((len(videos), column[is_kept].max(initial=0) + 1), -1, np.int32)
    table[owner[is_kept], column[is_kept]] = videos.tags[order][is_kept]
    return table


def get_duration_buckets(videos: Videos) -> Array:
    durations = videos.duration_seconds
    return np.where(durations > 0, np.searchsorted(DURATION_EDGES, durations), -1).astype(np.int32)


def parse_numeric_attribute(attribute: Categories) -> Array | None:
    """The values of an attribute that is a quantity, such as age, and None for a category."""
    if len(attribute.names) <= _NUMBER_BUCKETS:
        return None
    try:
        numbers = np.array(attribute.names, float)
    except ValueError:
        return None
    # Whole numbers that count up from zero or one are labels.
    is_code = numbers.min() <= 1 and numbers.max() <= len(numbers) + 5 and (numbers % 1 == 0).all()
    return None if is_code or not np.isfinite(numbers).all() else numbers


def group_attribute_values(dataset: Dataset) -> list[Array]:
    """Per attribute, the group of each value among users active so far, with a last cell for missing.

    A quantity falls into deciles. A value too rare to learn from, such as an e-mail address, gets -1.
    """
    is_active, tables = np.diff(dataset.starts) > 0, []
    for attribute in dataset.users.attributes.values():
        codes = attribute.codes[is_active]
        codes = codes[codes >= 0]
        numbers = parse_numeric_attribute(attribute)
        if numbers is not None and len(codes):
            groups = np.searchsorted(
                np.quantile(numbers[codes], np.arange(1, _NUMBER_BUCKETS) / _NUMBER_BUCKETS), numbers
            )
        else:
            counts = np.bincount(codes, minlength=len(attribute.names))
            frequent = np.argsort(-counts, kind="stable")[:_MAX_ATTRIBUTE_VALUES]
            frequent = frequent[counts[frequent] >= 5]
            groups = np.full(len(counts), -1)
            groups[frequent] = np.arange(len(frequent))
        tables.append(np.append(groups, -1).astype(np.int32))
    return tables
