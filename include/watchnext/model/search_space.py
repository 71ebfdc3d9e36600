"""The settings that `watchnext tune` searches, as declared by the components that the model settings use."""

from typing import Any

from watchnext.model.components import FEATURE_EXTRACTORS, RANKERS, RETRIEVERS, get_component_settings
from watchnext.model.fitted_pipeline import list_feature_groups, list_retrievers
from watchnext.settings import flatten_settings
from watchnext.settings.model import ModelSettings
from watchnext.settings.search_space import SearchSpace


def get_search_space(settings: ModelSettings) -> SearchSpace:
    components = _list_components(settings)
    return {key: value_range for _, component in components for key, value_range in component.search_space.items()}


def describe_edge_values(settings: ModelSettings) -> list[str]:
    """One message for each searched setting that is at or beyond an end of its range."""
    tables = {
        name: get_component_settings(name, component, settings).model_dump()
        for name, component in _list_components(settings)
        if any(key.startswith("components.") for key in component.search_space)
    }
    values = dict(flatten_settings(settings.model_settings.model_dump() | {"components": tables}))
    return [
        f"{key} is {values[key]:g}, at an end of its range of {value_range.low:g} to {value_range.high:g}"
        for key, value_range in get_search_space(settings).items()
        if values[key] is not None and value_range.is_edge(values[key])
    ]


def _list_components(settings: ModelSettings) -> list[tuple[str, Any]]:
    return [
        (settings.ranker, RANKERS[settings.ranker]),
        *((name, RETRIEVERS[name]) for name in list_retrievers(settings)),
        *((name, FEATURE_EXTRACTORS[name]) for name in list_feature_groups(settings)),
    ]
