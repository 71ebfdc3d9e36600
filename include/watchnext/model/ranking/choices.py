"""Fits and loads the ranker and the coarse stage that the settings name."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from watchnext.extras import require_extra
from watchnext.model.components import RANKERS
from watchnext.model.ranking.protocol import Ranker, TrainingData

_COARSE_STAGES = {"two_tower": "watchnext.model.ranking.neural.coarse:TwoTowerStage"}
_NEURAL_CHOICES = {"neural": "ranker", "two_tower": "coarse"}  # each with its setting
_NEURAL_PACKAGES = ("jax", "equinox", "optax")


def get_ranker_class(name: str) -> type[Ranker]:
    require_neural_extra(name)
    return RANKERS[name]


def fit_ranker(data: TrainingData) -> tuple[Ranker, dict[str, Any]]:
    """With the coarse stage in front, unless the ranker is a fixed rule, which needs none."""
    fine, training = get_ranker_class(data.settings.ranker).fit(data)
    if data.settings.coarse == "none" or not fine.trained:
        return fine, training
    staged, coarse = _get_coarse_class(data.settings.coarse).fit_before(data, fine)
    return staged, training | {"coarse": coarse}


def load_ranker(name: str, coarse: str, files: Mapping[str, bytes]) -> Ranker:
    fine = get_ranker_class(name).from_files(files)
    return fine if coarse == "none" or not fine.trained else _get_coarse_class(coarse).load_before(files, fine)


def require_neural_extra(choice: str) -> None:
    """Does nothing for a ranker or coarse stage that is not neural."""
    for package in _NEURAL_PACKAGES if choice in _NEURAL_CHOICES else ():
        require_extra("neural", package, f"{_NEURAL_CHOICES[choice]}={choice}")


def _get_coarse_class(name: str) -> Any:
    require_neural_extra(name)
    return resolve_name(_COARSE_STAGES[name])
