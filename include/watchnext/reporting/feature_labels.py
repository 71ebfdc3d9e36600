"""What each feature and score term measures, for a reader who does not know the model."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from re import fullmatch

# The first pattern that matches the whole name applies. Labels are noun phrases, since a term may have either sign.
_LABELS = {
    r"prior|lift": "popularity with similar users",
    r"(ease|covisitation)(_\w+)?": "shared viewers with watched videos",
    r"sequence(_\w+)?": "what viewers watch next",
    r"(factorization|fm)(_\w+)?": "match with the whole history",
    r"tag_affinity\w*": "tags of watched videos",
    r"uploader_affinity\w*": "uploaders of watched videos",
    r"title_affinity\w*": "titles of watched videos",
    r"embedding\w*": "content of watched videos",
    r"repeats\w*": "earlier watches of this video",
    r"merged_score": "agreement of the retrievers",
    r"popularity|watched_\w+|shown_\w+|seen_share": "overall popularity",
    r"trend_\w+": "popularity trend",
    r"popularity_gap|user_mainstream": "popularity against the user's usual",
    r"age_days|age_gap|user_video_age": "upload date",
    r"log_duration|duration_gap": "duration",
    r"qualified_rate|completion|watch_ratio": "how much of it viewers watch",
    r"like_rate|dislike_rate": "likes and dislikes",
    r"user(?:_category)?\.(.+)": r"the user's \1",
    r"(?:video|category)\.(.+)": r"the video's \1",
    r"user_\w+": "the user's activity",
    r"objective_term": "the feed's objective",
    r"next_watch|ranking_net": "the neural ranker's prediction",
    r"like": "predicted likes",
    r"dislike": "predicted dislikes",
    r"watch_time": "predicted watch time",
}


@cache
def get_feature_label(name: str) -> str:
    """A plugin's feature keeps its name."""
    return next(
        (match.expand(label) for pattern, label in _LABELS.items() if (match := fullmatch(pattern, name))), name
    )


def sum_by_label(contributions: Mapping[str, float]) -> dict[str, float]:
    """The sum of the features that share each label, largest first."""
    totals: defaultdict[str, float] = defaultdict(float)
    for name, contribution in contributions.items():
        totals[get_feature_label(name)] += contribution
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
