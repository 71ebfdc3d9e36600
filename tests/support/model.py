"""Fitted pipelines, models and lists from a small simulated dataset, without a registry."""

from functools import cache

import numpy as np
import pyarrow as pa

from tests.support.logs import export, make_dataset, write_source
from watchnext.data.simulation import Simulator
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.context import FitContext
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.fixed import rank_by_retriever
from watchnext.model.retrieval.factorization.fitting import fit_fold
from watchnext.pipeline.fit_retrievers import select_candidates
from watchnext.pipeline.score import list_videos, score_shard
from watchnext.pipeline.train import train
from watchnext.records import TrainingSpec
from watchnext.settings import load_settings
from watchnext.storage.store import Store

SMALL_MODEL = ("horizon_days=2", "factorization.folds=2", "exposure.fits=1")


@cache
def get_tables():
    """DataFrames by table name. They are shared, so copy one before changing it."""
    simulator = Simulator(seed=5, users=4000, videos=400, days=14)
    events = pa.concat_tables(simulator.browse(day) for day in range(simulator.days))
    tables = {"events": events, "videos": simulator.build_videos_table(), "users": simulator.build_users_table()}
    return {name: table.to_pandas() for name, table in tables.items()}


def build_settings(*overrides):
    return load_settings(overrides=[*SMALL_MODEL, *overrides])


def build_dataset(*overrides, **replaced_tables):
    return make_dataset(**get_tables() | replaced_tables, settings=build_settings(*overrides))


@cache
def get_default_dataset():
    return build_dataset()


def create_fit_context(dataset, *overrides):
    """At the dataset's cutoff. The folds are fitted on first use."""
    settings = build_settings(*overrides).model_settings

    @cache
    def fit_folds():
        folds = range(settings.factorization.folds)
        return [next(fit_fold(dataset, settings, fold, [dataset.cutoff])) for fold in folds]

    return FitContext(dataset, settings, fit_folds)


def fit_pipeline(dataset, *overrides):
    return FittedPipeline.fit(create_fit_context(dataset, *overrides))


def select_all_users(dataset):
    return UserBatch.from_indices(dataset, np.arange(len(dataset.users)))


def select_users(dataset, *user_ids):
    return UserBatch.from_indices(dataset, np.array([dataset.users.ids.index(name).as_py() for name in user_ids]))


def get_video_ids(dataset, video_indices):
    """For users × videos, a list of ids per user, without the padding."""
    video_ids = dataset.videos.ids.to_pylist()
    return [[video_ids[video] for video in row if video >= 0] for row in video_indices.tolist()]


def build_lists(dataset, *overrides, retriever="popular_recent"):
    """Video ids by user id, from one retriever followed by the list rules."""
    pipeline = fit_pipeline(dataset, *overrides)
    batch = pipeline.create_batch(select_all_users(dataset))
    lists = pipeline.rules.build_lists(batch, *rank_by_retriever(batch, retriever))
    return dict(zip(dataset.users.ids.to_pylist(), get_video_ids(dataset, lists), strict=True))


def create_training_spec(directory, *overrides, **replaced_tables):
    """Exports the tables on the day of their last event. Returns the store and the spec."""
    tables, overrides = get_tables() | replaced_tables, (*SMALL_MODEL, "training.cutoffs=2", *overrides)
    source, day = write_source(directory / "source", **tables), tables["events"].ts.max().date()
    snapshot, settings = export(source, directory / "store", day, *overrides).snapshot, build_settings(*overrides)
    spec = TrainingSpec(
        day=snapshot.day, snapshot_id=snapshot.id, model_settings=settings.model_settings, code_hash="test"
    )
    return Store(directory / "store"), spec


def train_model(directory, *overrides, **replaced_tables):
    """Through the stages that the DAG calls. Returns the store, the spec and the model card."""
    store, spec = create_training_spec(directory, *overrides, **replaced_tables)
    select_candidates(store, spec)
    return store, spec, train(store, spec)


def score_all_users(store, spec, card, shard_count=1):
    """Video ids by user id; "" has the fallback list."""
    keys = [score_shard(store, spec, card, shard, shard_count) for shard in range(shard_count)]
    rows = pa.concat_tables(map(store.read_table, keys)).to_pylist()
    video_ids = np.array(list_videos(store, spec, card))
    return {row["user_id"]: video_ids[np.frombuffer(row["codes"], "<u4")].tolist() for row in rows}
