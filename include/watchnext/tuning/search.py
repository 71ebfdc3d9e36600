"""Searches a ranker's settings on earlier holdouts, and confirms the best trial on a later, unseen one."""

import logging
import os
from datetime import date
from pathlib import Path
from typing import Any

import optuna
import tomli_w
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from pydantic import BaseModel

from watchnext.checks.gate import format_interval
from watchnext.errors import InputError
from watchnext.hashing import compute_digest, get_code_hash
from watchnext.model.search_space import describe_edge_values, get_search_space
from watchnext.pipeline.compatibility import validate_model_settings
from watchnext.pipeline.leases import hold_lease
from watchnext.settings import with_overrides
from watchnext.settings.model import ModelSettings
from watchnext.settings.search_space import Range
from watchnext.storage.prefixes import TUNING_PREFIX
from watchnext.tuning.compare import Comparison, Split, Variant, build_comparison, list_holdout_days
from watchnext.workspace import Workspace

_HEADER = "# Written by watchnext tune."

logger = logging.getLogger(__name__)


class Study(BaseModel, frozen=True):
    base: ModelSettings
    searched: list[Split]
    unseen: Split

    @property
    def directory(self) -> str:
        """Keyed by every input of a trial, so that a search resumes only if none has changed."""
        return f"{TUNING_PREFIX}/{self.unseen.day}-{compute_digest([self.model_dump(mode='json'), get_code_hash()])}"

    @property
    def settings_key(self) -> str:
        return f"{self.directory}/tuned.toml"


class Trial(BaseModel, frozen=True):
    values: dict[str, int | float]
    ndcg20: float  # over all the searched holdouts


class TuningResult(BaseModel, frozen=True):
    trials: list[Trial]
    base_ndcg20: float  # on the searched holdouts
    confirmation: Comparison
    edges: list[str]
    summary: str
    settings_file: str


def plan_study(workspace: Workspace, day: date, splits: int) -> Study:
    """Each searched snapshot ends before the holdout of `day` begins."""
    base = workspace.settings.model_settings
    validate_model_settings(base)
    if not get_search_space(base):
        raise InputError(f"{base.ranker} has nothing to tune. Choose a trained ranker, such as lightgbm.")
    *searched, unseen = (
        Split.export(workspace, item, [base]) for item in list_holdout_days(day, splits + 1, base.horizon_days)
    )
    return Study(base=base, searched=searched, unseen=unseen)


def run_trials(workspace: Workspace, study: Study, count: int) -> list[Trial]:
    """The first `count` trials. Each is stored as it ends, and depends only on those before it."""
    store, trials = workspace.store, list[Trial]()
    for number in range(count):
        key = f"{study.directory}/trial-{number}.json"
        if not store.exists(key):
            values = _suggest(study.base, trials)
            ndcg20 = _measure_on_splits(workspace, study.searched, _apply_values(workspace, study, values)).mean()
            store.write_json(key, Trial(values=values, ndcg20=ndcg20).model_dump())
            logger.info("Trial %d of %d: NDCG@20 %.4f with %s", number + 1, count, ndcg20, values)
        trials.append(Trial.model_validate(store.read_json(key)))
    return trials


def confirm_best_trial(workspace: Workspace, study: Study, trials: list[Trial]) -> TuningResult:
    """The best trial's score has selection bias, so only the unseen holdout can confirm it."""
    best = max(trials, key=lambda trial: trial.ndcg20)
    winner = _apply_values(workspace, study, best.values)
    with hold_lease(workspace, study.unseen.day):
        base, tuned = (
            _measure_on_splits(workspace, [study.unseen], model_settings) for model_settings in (study.base, winner)
        )
        confirmation = build_comparison(workspace, base, {"winner": tuned})
    row = confirmation.rows[1]
    assert row.difference is not None
    confirmed = row.verdict == "better" and not row.leaks
    summary = (
        f"On the unseen holdout the winner is {'leaking' if row.leaks else row.verdict}: "
        f"{format_interval(row.difference)}. "
        f"The file holds the {'winner' if confirmed else 'base settings'}."
    )
    notes = [_HEADER, f"# {summary}", *(f"# Winner: {key} = {value}" for key, value in best.values.items())]
    text = "\n".join([*notes, "", _format_toml(winner if confirmed else study.base)])
    workspace.store.write_bytes(study.settings_key, text.encode())
    return TuningResult(
        trials=trials,
        base_ndcg20=_measure_on_splits(workspace, study.searched, study.base).mean(),
        confirmation=confirmation,
        edges=describe_edge_values(winner),
        summary=summary,
        settings_file=text,
    )


def require_replaceable(file: Path) -> None:
    """Called before the search, so that it cannot fail at the end or overwrite a user's settings file."""
    if not (file.parent.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)):
        raise InputError(f"Cannot write {file}. Give --out a file in an existing, writable directory.")
    if file.exists() and not (file.is_file() and file.read_bytes().startswith(_HEADER.encode())):
        raise InputError(f"{file} exists, and `watchnext tune` did not write it. Give another --out.")


def _suggest(base: ModelSettings, earlier_trials: list[Trial]) -> dict[str, Any]:
    """Rebuilds the Optuna study on each call, because its storages need a database or a shared disk."""
    space = {key: _create_distribution(value_range) for key, value_range in get_search_space(base).items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=base.seed + len(earlier_trials))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(
        optuna.create_trial(params=item.values, distributions=space, value=item.ndcg20) for item in earlier_trials
    )
    suggested_values = study.ask(space).params
    return {key: value if isinstance(value, int) else float(f"{value:.3g}") for key, value in suggested_values.items()}


def _create_distribution(value_range: Range) -> BaseDistribution:
    if isinstance(value_range.low, int) and isinstance(value_range.high, int):
        return IntDistribution(value_range.low, value_range.high, log=True)
    return FloatDistribution(value_range.low, value_range.high, log=True)


def _apply_values(workspace: Workspace, study: Study, values: dict[str, Any]) -> ModelSettings:
    settings = workspace.settings.model_copy(update=dict(study.base))
    return with_overrides(settings, [f"{key}={value}" for key, value in values.items()]).model_settings


def _measure_on_splits(workspace: Workspace, splits: list[Split], model_settings: ModelSettings) -> Variant:
    return Variant([split.measure(workspace, model_settings) for split in splits])


def _format_toml(model_settings: ModelSettings) -> str:
    """Only the model settings, because the source settings may contain a password."""
    return tomli_w.dumps(model_settings.model_dump(mode="json", exclude_defaults=True, exclude_none=True))
