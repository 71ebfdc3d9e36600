"""The simulated snapshot that the contract tests share. It is created once per process."""

import atexit
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from watchnext.data.simulation import simulate
from watchnext.data.snapshots.export import export_snapshot
from watchnext.data.snapshots.manifest import Snapshot
from watchnext.hashing import get_code_hash
from watchnext.model.context import FitContext
from watchnext.pipeline import artifacts
from watchnext.pipeline.compatibility import validate_model_settings
from watchnext.pipeline.factorize import factorize
from watchnext.records import TrainingSpec
from watchnext.settings import Settings, load_settings
from watchnext.storage.store import Store

_SMALL_MODEL = ("factorization.folds=2", "exposure.fits=1", "training.cutoffs=2", "training.max_trees=20")


@dataclass(frozen=True)
class SimulatedDay:
    store: Store
    settings: Settings
    spec: TrainingSpec

    @classmethod
    def create(cls, overrides: Iterable[str]) -> "SimulatedDay":
        settings, (store, snapshot) = load_settings(overrides=[*_SMALL_MODEL, *overrides]), _export_simulation()
        validate_model_settings(settings.model_settings)
        spec = TrainingSpec(
            day=snapshot.day, snapshot_id=snapshot.id, model_settings=settings.model_settings, code_hash=get_code_hash()
        )
        return cls(store, settings, spec)

    def create_fit_context(self) -> FitContext:
        for fold in range(self.settings.factorization.folds):
            factorize(self.store, self.spec, fold)
        return artifacts.create_fit_context(
            self.store, self.spec, artifacts.load_spec_dataset(self.store, self.spec).cutoff
        )


@cache
def _export_simulation() -> tuple[Store, Snapshot]:
    directory = Path(tempfile.mkdtemp(prefix="watchnext-contracts-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    day, store = simulate(directory / "source", users=1500, videos=300, days=16), Store(directory / "artifacts")
    videos = pd.read_parquet(videos_path := directory / "source" / "videos.parquet")
    videos.assign(embedding=list(np.random.default_rng(0).normal(size=(len(videos), 8)))).to_parquet(videos_path)
    return store, export_snapshot(str(directory / "source"), day, Settings(), store).snapshot
