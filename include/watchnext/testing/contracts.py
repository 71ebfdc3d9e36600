"""What the pipeline assumes about each kind of component."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.testing import assert_equal
from propcache.api import cached_property

from watchnext.checks.model.runner import run_check
from watchnext.dataset.interactions import Dataset
from watchnext.dataset.user_batch import UserBatch
from watchnext.model.components import FEATURE_EXTRACTORS, get_component_settings
from watchnext.model.context import FitContext
from watchnext.model.eligibility import EligibilityRules
from watchnext.model.features.columns import build_feature_matrix, validate_column
from watchnext.model.fitted_pipeline import FittedPipeline
from watchnext.model.ranking.choices import fit_ranker, load_ranker
from watchnext.model.retrieval.base import Query, Retriever
from watchnext.model.retrieval.generator import fit_retriever
from watchnext.numerics.serialization import from_bytes, pack, to_bytes, unpack
from watchnext.numerics.types import Array
from watchnext.pipeline import artifacts
from watchnext.pipeline.ensure_model import ensure_model
from watchnext.pipeline.evaluate import evaluate
from watchnext.pipeline.fit_retrievers import ensure_fitted_pipeline, select_candidates
from watchnext.pipeline.train import create_training_data
from watchnext.pipeline.validate import build_check_context
from watchnext.testing.simulated_day import SimulatedDay

_USER_COUNT, _VIDEO_COUNT = 40, 25


class _Contract:
    name: ClassVar[str]
    overrides: ClassVar[Sequence[str]] = ()  # further settings, as KEY=VALUE


class RetrieverContract(_Contract):
    @cached_property
    def context(self) -> FitContext:
        return SimulatedDay.create(self.overrides).create_fit_context()

    def compute_outputs(self, retriever: Retriever, users: UserBatch) -> tuple[Array, Array]:
        """The retrieved videos, and the scores of fixed videos after a padding column, which is dropped."""
        query = Query(users, EligibilityRules.fit(self.context).apply(users))
        video_indices = np.tile(np.append(-1, self.context.eligible[:_VIDEO_COUNT]), (len(users), 1)).astype(np.int32)
        return retriever.retrieve(query, _VIDEO_COUNT), retriever.score_pairs(query, video_indices)[:, 1:]

    def test_outputs_have_the_documented_shape_and_type(self) -> None:
        retriever, dataset = fit_retriever(self.name, self.context), self.context.dataset
        proposal_count = 0
        for users in (_select_users(dataset), UserBatch.create_anonymous(dataset)):
            videos, scores = self.compute_outputs(retriever, users)
            assert (videos.dtype, videos.shape) == (np.int32, (len(users), _VIDEO_COUNT)), "retrieve: int32, users × k"
            assert (scores.dtype, scores.shape) == (np.float32, videos.shape), "score_pairs: float32, as video_indices"
            assert videos.min() >= -1 and videos.max() < len(dataset.videos), "retrieve returned an invalid index"
            assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in videos), "retrieve repeated a video"
            assert not ((videos[:, :-1] < 0) & (videos[:, 1:] >= 0)).any(), "retrieve returned a video after padding"
            assert not np.isnan(scores).any(), "score_pairs returned NaN"
            proposal_count += int((videos >= 0).sum())
        assert proposal_count, "retrieve proposed no video to any user"

    def test_outputs_do_not_depend_on_the_other_users(self) -> None:
        retriever = fit_retriever(self.name, self.context)
        _assert_rows_independent(lambda users: self.compute_outputs(retriever, users), self.context.dataset)

    def test_refitted_and_stored_copies_give_equal_outputs(self) -> None:
        users, original = _select_users(self.context.dataset), fit_retriever(self.name, self.context)
        refitted = fit_retriever(self.name, SimulatedDay.create(self.overrides).create_fit_context())
        expected = self.compute_outputs(original, users)
        assert_equal(self.compute_outputs(refitted, users), expected, "fit is not deterministic")
        assert_equal(self.compute_outputs(_store_and_load(original), users), expected, "the stored copy differs")


class FeatureExtractorContract(_Contract):
    @cached_property
    def day(self) -> SimulatedDay:
        return SimulatedDay.create([f"features.groups=['{self.name}']", *self.overrides])

    @cached_property
    def pipeline(self) -> FittedPipeline:
        ensure_fitted_pipeline(self.day.store, self.day.spec, "serving")
        return artifacts.read_fitted_pipeline(self.day.store, self.day.spec, "serving")

    def compute_features(self, extractor: Any, users: UserBatch, columns: slice = slice(None)) -> Array:
        """Users × videos × features, for the `columns` of the most popular videos."""
        videos = self.pipeline.generator.by_popularity[:_VIDEO_COUNT][columns]
        video_indices = np.tile(videos, (len(users), 1))
        features = extractor.extract(self.pipeline.create_batch(users), video_indices)
        for name, column in features.items():
            assert column.values.dtype == np.float32, f"{name} is not float32"
            validate_column(name, column, video_indices, users.video_count)
        matrix = build_feature_matrix(features, list(features), video_indices, np.ones(video_indices.shape, bool))
        return matrix.reshape(*video_indices.shape, len(features))

    def test_features_do_not_depend_on_the_other_users_or_videos(self) -> None:
        extractor, dataset = (
            self.pipeline.extractors[self.name],
            artifacts.load_spec_dataset(self.day.store, self.day.spec),
        )
        _assert_rows_independent(lambda users: [self.compute_features(extractor, users)], dataset)
        self.compute_features(extractor, UserBatch.create_anonymous(dataset))
        users, subset = _select_users(dataset), slice(3, None, 2)
        expected = self.compute_features(extractor, users)[:, subset]
        assert_equal(self.compute_features(extractor, users, subset), expected, "a feature reads the other videos")

    def test_refitted_and_stored_copies_give_equal_features(self) -> None:
        extractor_class, context = FEATURE_EXTRACTORS[self.name], self.day.create_fit_context()
        refitted = extractor_class.fit(context, get_component_settings(self.name, extractor_class, context.settings))
        users = _select_users(context.dataset)
        stored_features = self.compute_features(self.pipeline.extractors[self.name], users)
        assert_equal(self.compute_features(refitted, users), stored_features, "the stored copy differs from a new fit")


class RankerContract(_Contract):
    def test_scores_are_valid_independent_of_the_batch_and_equal_after_storage(self) -> None:
        day = SimulatedDay.create([f"ranker={self.name}", *self.overrides])
        select_candidates(day.store, day.spec)
        pipeline, dataset = (
            artifacts.read_fitted_pipeline(day.store, day.spec, "serving"),
            artifacts.load_spec_dataset(day.store, day.spec),
        )
        ranker, _ = fit_ranker(create_training_data(day.store, day.spec))
        scorer, batch = ranker.create_scorer(pipeline), pipeline.create_batch(_select_users(dataset))
        videos, scores = scorer(batch)
        assert (videos.dtype, scores.dtype, videos.shape) == (np.int32, np.float32, scores.shape)
        assert np.isfinite(scores).any() and not np.isnan(scores).any(), "the scores are NaN or all -inf"
        assert batch.query.eligibility.compute_mask(videos)[scores > -np.inf].all(), "an ineligible video has a score"
        _assert_rows_independent(lambda users: scorer(pipeline.create_batch(users)), dataset)
        stored = load_ranker(self.name, day.settings.coarse, ranker.to_files())
        assert_equal(tuple(stored.create_scorer(pipeline)(batch)), (videos, scores), "the stored copy differs")


class CheckContract(_Contract):
    def test_model_without_a_fault_is_not_held(self) -> None:
        day = SimulatedDay.create(self.overrides)
        card = ensure_model(day.store, day.spec)
        evaluation = evaluate(day.store, day.spec, card, None)
        context = build_check_context(day.store, day.spec, day.settings, card, None, evaluation, [])
        result, _ = run_check(self.name, context, ())
        assert result.passed or not result.blocking, result.detail
        assert result.detail, "the check does not describe what it measured"


def _select_users(dataset: Dataset) -> UserBatch:
    """From the least to the most active."""
    by_activity = np.argsort(np.diff(dataset.starts), kind="stable")
    return UserBatch.from_indices(dataset, by_activity[np.linspace(0, len(by_activity) - 1, _USER_COUNT).astype(int)])


def _assert_rows_independent(compute: Callable[[UserBatch], Sequence[Array]], dataset: Dataset) -> None:
    users = _select_users(dataset)
    outputs = compute(users)
    for rows in (np.array([_USER_COUNT - 1]), np.arange(_USER_COUNT)[::-3]):
        expected = [output[rows] for output in outputs]
        assert_equal(list(compute(users.take(rows))), expected, "a user's result depends on the other users")


def _store_and_load(component: Any) -> Any:
    return unpack(type(component), from_bytes(to_bytes(pack(component))))
