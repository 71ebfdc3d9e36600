"""Where the model steps keep their work. Each artifact is named by exactly the settings that it depends on,
so that two recipes, such as today's and the live model's, share whatever they have in common."""

from typing import Literal

from watchnext.data.snapshots.loading import load_dataset
from watchnext.dataset.interactions import Dataset
from watchnext.errors import WatchnextError
from watchnext.hashing import compute_digest
from watchnext.model.components import FEATURE_EXTRACTORS, RETRIEVERS, get_component_settings
from watchnext.model.context import FitContext
from watchnext.model.fitted_pipeline import FittedPipeline, list_feature_groups, list_retrievers
from watchnext.model.ranking.choices import load_ranker
from watchnext.model.ranking.protocol import Ranker
from watchnext.numerics.serialization import pack, unpack
from watchnext.numerics.types import Array
from watchnext.records import ModelCard, TrainingSpec
from watchnext.settings.model import ModelSettings
from watchnext.storage.integrity import CorruptArtifactError
from watchnext.storage.prefixes import MODELS_PREFIX, WORK_PREFIX
from watchnext.storage.store import Store

Stage = Literal["holdout", "serving"]

_FOLD_SETTINGS = {"horizon_days": True, "seed": True, "factorization": True, "training": {"cutoffs"}}
_ROW_SETTINGS = {"cutoffs", "max_users", "negatives", "negatives_per_positive"}


def _get_directory(spec: TrainingSpec, kind: str, *inputs: object) -> str:
    return f"{WORK_PREFIX}/{spec.day}/{spec.snapshot_id}/{kind}-{compute_digest([spec.code_hash, *inputs])}"


def _describe_pipeline(settings: ModelSettings) -> list[object]:
    """What a fitted pipeline depends on. The ranker counts only through the components that it needs."""
    shared = _FOLD_SETTINGS | dict.fromkeys(("list_size", "candidates", "features", "rules", "rows"), True)
    shared |= {"objective": True, "objective_weight": True}
    components = [(name, RETRIEVERS[name]) for name in list_retrievers(settings)]
    components += [(name, FEATURE_EXTRACTORS[name]) for name in list_feature_groups(settings)]
    own = [
        (name, get_component_settings(name, component, settings).model_dump(mode="json"))
        for name, component in components
    ]
    return [settings.model_dump(mode="json", include=shared), own]  # type: ignore[arg-type]


def get_fold_key(spec: TrainingSpec, fold: int, cutoff: int) -> str:
    inputs = spec.model_settings.model_dump(mode="json", include=_FOLD_SETTINGS)  # type: ignore[arg-type]
    return f"{_get_directory(spec, 'folds', inputs)}/{fold}-{cutoff}.npz"


def get_pipeline_key(spec: TrainingSpec, stage: Stage) -> str:
    return f"{_get_directory(spec, 'pipelines', _describe_pipeline(spec.model_settings))}/{stage}.npz"


def get_training_rows_key(spec: TrainingSpec) -> str:
    inputs = _describe_pipeline(spec.model_settings), spec.model_settings.training.model_dump(include=_ROW_SETTINGS)
    return _get_directory(spec, "training-rows", inputs) + ".npz"


def get_metrics_key(spec: TrainingSpec, model_key: str) -> str:
    """A model's results per user on the job's holdout."""
    return f"{spec.directory}/outcome-{model_key}.npz"


def load_spec_dataset(store: Store, spec: TrainingSpec) -> Dataset:
    return load_dataset(store, spec.day, spec.snapshot_id).select_user_columns(spec.model_settings.user_columns)


def create_fit_context(store: Store, spec: TrainingSpec, cutoff: int) -> FitContext:
    """The log before `cutoff`, one of the day's cutoffs, with the folds that were fitted on it."""
    dataset = load_spec_dataset(store, spec)

    def load_fold_factors() -> list[dict[str, Array]]:
        return [
            store.read_arrays(get_fold_key(spec, fold, cutoff))
            for fold in range(spec.model_settings.factorization.folds)
        ]

    is_for_training = cutoff < dataset.cutoff - spec.model_settings.horizon
    return FitContext(dataset.truncate(cutoff), spec.model_settings, load_fold_factors, is_for_training)


def write_fitted_pipeline(store: Store, spec: TrainingSpec, stage: Stage, fitted_pipeline: FittedPipeline) -> None:
    store.write_arrays(get_pipeline_key(spec, stage), pack(fitted_pipeline))


def read_fitted_pipeline(store: Store, spec: TrainingSpec, stage: Stage) -> FittedPipeline:
    return unpack(FittedPipeline, store.read_arrays(get_pipeline_key(spec, stage)))


def build_model_spec(card: ModelCard, spec: TrainingSpec) -> TrainingSpec:
    """Today's snapshot under the settings stored with a model.

    Where a video may be shown is today's business, whichever model ranks it.
    """
    model_settings = ModelSettings.model_validate(card.recipe).with_daily_rules(spec.model_settings.daily_rules)
    return spec.model_copy(update={"model_settings": model_settings})


def get_card_key(model_key: str) -> str:
    return f"{MODELS_PREFIX}/{model_key}/card.json"


def write_model(store: Store, card: ModelCard, ranker: Ranker) -> None:
    files = ranker.to_files()
    for name, data in files.items():
        store.write_bytes(f"{MODELS_PREFIX}/{card.key}/{name}", data)
    # Last, since it is what says that the model is whole.
    checksums = {name: compute_digest(data) for name, data in files.items()}
    manifest = {"card": card.model_dump(mode="json"), "files": list(files), "checksums": checksums}
    store.write_json(get_card_key(card.key), manifest)


def has_model(store: Store, model_key: str) -> bool:
    """False for a model with a missing or corrupt file, so that it is trained again."""
    try:
        _read_model_files(store, model_key)
    except (FileNotFoundError, CorruptArtifactError):
        return False
    return True


def read_card(store: Store, model_key: str) -> ModelCard:
    if not store.exists(get_card_key(model_key)):
        raise WatchnextError(
            f"Model {model_key} is not in the artifact store. Clear the `train` task or run the day again."
        )
    return ModelCard.model_validate(store.read_json(get_card_key(model_key))["card"])


def read_model_files(store: Store, card: ModelCard) -> dict[str, bytes]:
    return _read_model_files(store, card.key) if card.trained else {}


def _read_model_files(store: Store, model_key: str) -> dict[str, bytes]:
    manifest = store.read_json(get_card_key(model_key))
    checksums = manifest.get("checksums", {})  # the first release stored none
    files = {
        name: store.read_bytes(f"{MODELS_PREFIX}/{model_key}/{name}", checksums.get(name)) for name in manifest["files"]
    }
    for name, data in files.items():
        # LightGBM aborts the process on a truncated model.
        if name not in checksums and name.endswith("trees.txt") and b"end of parameters" not in data:
            raise CorruptArtifactError(
                store.path(f"{MODELS_PREFIX}/{model_key}/{name}"), f"truncated at {len(data)} bytes"
            )
    return files


def read_ranker(store: Store, card: ModelCard) -> Ranker:
    return load_ranker(card.ranker, card.recipe.get("coarse", "none"), read_model_files(store, card))
