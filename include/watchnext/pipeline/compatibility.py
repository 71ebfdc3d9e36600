"""Whether this code supports given model settings, and can reproduce a stored model's features."""

from pydantic import ValidationError

from watchnext.errors import InputError
from watchnext.model.components import FEATURE_EXTRACTORS, RANKERS, RETRIEVERS, get_component_settings
from watchnext.model.features import columns
from watchnext.model.ranking.choices import require_neural_extra
from watchnext.records import ModelCard
from watchnext.settings.model import ModelSettings


def can_reproduce(card: ModelCard) -> bool:
    return find_incompatibility(card) is None


def find_incompatibility(card: ModelCard) -> str | None:
    """Why this code cannot compute the features that the model was trained on, such as a missing plugin."""
    reason = "this code cannot reproduce its features"
    try:
        validate_model_settings(ModelSettings.model_validate(card.recipe))
    except InputError as error:
        return f"{reason}. {str(error).rstrip('.')}"
    except ValidationError:
        return reason
    return reason if card.trained and card.feature_version != columns.FEATURE_VERSION else None


def validate_model_settings(settings: ModelSettings) -> None:
    RANKERS.require(settings.ranker, "ranker")
    RETRIEVERS.require(settings.candidates.fill, "candidates.fill")
    for name in settings.candidates.quotas:
        RETRIEVERS.require(name, "candidates.quotas")
    for name in settings.features.groups:
        FEATURE_EXTRACTORS.require(name, "features.groups")
    require_neural_extra(settings.ranker)
    require_neural_extra(settings.coarse)
    for name in settings.components:
        _validate_component_table(name, settings)
    if (
        settings.coarse != "none"
        and RANKERS[settings.ranker].trained
        and not RANKERS[settings.ranker].uses_training_rows
    ):
        raise InputError(
            f"Setting coarse: {settings.ranker} searches the catalogue itself, and needs no coarse stage. "
            "Set coarse=none, or choose ranker=lightgbm or ranker=neural."
        )


def _validate_component_table(name: str, settings: ModelSettings) -> None:
    components = [registry[name] for registry in (RETRIEVERS, FEATURE_EXTRACTORS, RANKERS) if name in registry]
    configurable = [component for component in components if hasattr(component, "Settings")]
    if not configurable:
        raise InputError(
            f"Setting components.{name}: no installed component of that name has settings. See docs/settings.md."
        )
    for component in configurable:
        if any(get_component_settings(name, component, settings) is section for section in vars(settings).values()):
            raise InputError(f"Setting components.{name}: its settings are in a top-level table. See docs/settings.md.")
