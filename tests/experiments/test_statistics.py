import hashlib
from collections import Counter
from datetime import date

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks.experiment_errors import Split, export_dataset
from tests.support.logs import make_dataset
from watchnext.data.days import list_days_between
from watchnext.dataset.interactions import DAY
from watchnext.errors import InputError
from watchnext.experiments.analysis import Population, analyze_looks
from watchnext.experiments.assignment import assign
from watchnext.experiments.statistics import compute_lifts, compute_sample_ratio_p
from watchnext.settings import load_settings
from watchnext.settings.experiments import AnalysisSettings, ExperimentSettings

USERS = 4000
ARMS, NO_COVARIATES = np.arange(USERS) % 2, np.zeros((USERS, 1))


def create_experiment(name="test", **shares):
    arms = {arm: {"share": share} for arm, share in (shares or {"a": 0.5, "b": 0.5}).items()}
    return ExperimentSettings(name=name, arms=arms)


def compute_lift(values, covariates=NO_COVARIATES, **analysis_settings):
    return compute_lifts(values, covariates, ARMS, 2, AnalysisSettings(**analysis_settings))[0]


def test_assignment_matches_documented_hash_and_shares():
    users, three = [f"é{number}" for number in range(20_000)], create_experiment(z=0.2, a=0.3, m=0.5)
    arms = assign(three, users)
    points = [int(hashlib.sha256(f"test:{user}".encode()).hexdigest()[:16], 16) / 2**64 for user in users]
    assert arms == ["z" if point < 0.2 else "a" if point < 0.5 else "m" for point in points]
    pairs = Counter(zip(assign(create_experiment("one"), users), assign(create_experiment("two"), users), strict=True))
    assert stats.chisquare(list(pairs.values())).pvalue > 0.01


def test_sample_ratio_p_equals_chi_squared_test():
    expected = stats.chisquare([230, 290, 480], [200, 300, 500]).pvalue
    assert compute_sample_ratio_p(np.array([230, 290, 480]), np.array([0.2, 0.3, 0.5])) == pytest.approx(expected)


def test_interval_excludes_zero_where_welch_test_rejects():
    values = np.random.default_rng(0).exponential(1 + 0.1 * ARMS)
    p = stats.ttest_ind(values[ARMS == 1], values[ARMS == 0], equal_var=False).pvalue
    assert compute_lift(values, alpha=p * 3, days=3).low == pytest.approx(0, abs=1e-9)


def test_daily_looks_keep_false_positive_rate_below_alpha():
    rng, false_positive_counts = np.random.default_rng(1), Counter()
    for _ in range(150):
        totals = np.cumsum(rng.exponential(size=(14, USERS)), axis=0)
        for days in (14, 1):
            false_positive_counts[days] += any(
                compute_lift(values, days=days).finding in ("better", "worse") for values in totals
            )
    assert false_positive_counts[14] <= 0.05 * 150 and false_positive_counts[1] > 0.12 * 150


def test_interval_has_nominal_coverage_and_power():
    rng, covered, actual = np.random.default_rng(2), [], []
    for _ in range(500):
        activity_rates = rng.lognormal(0, 0.7, USERS)
        covariates, values = rng.poisson(3 * activity_rates)[:, None], rng.poisson(activity_rates).astype(float)
        size = compute_lift(values, covariates, days=1).detectable
        injected = compute_lift(values * (1 + size * ARMS), covariates, days=1)
        covered.append(injected.low <= size <= injected.high)
        actual.append(injected.finding == "better")
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)
    assert np.mean(actual) == pytest.approx(0.8, abs=0.05)


def test_cuped_removes_variance_explained_by_covariates():
    rng = np.random.default_rng(3)
    covariates = rng.normal(size=(USERS, 1))
    values = 10 + covariates[:, 0] + rng.normal(size=USERS)
    plain, adjusted = compute_lift(values), compute_lift(values, covariates)
    assert adjusted.variance_removed == pytest.approx(np.corrcoef(values, covariates[:, 0])[0, 1] ** 2)
    assert (adjusted.high - adjusted.low) / (plain.high - plain.low) == pytest.approx(0.5**0.5, rel=0.05)


def test_finding_is_flat_only_with_enough_power():
    values = np.random.default_rng(4).exponential(size=USERS)
    assert [compute_lift(values, smallest_effect=size).finding for size in (0.2, 0.05)] == ["flat", "too_early"]
    assert compute_lift(values * (np.arange(USERS) < 60)).lift is None
    assert compute_lift(values * (ARMS == 0)).finding == "worse"


def test_finding_is_not_flat_while_interval_contains_smallest_effect():
    values = np.repeat(np.random.default_rng(5).exponential(size=USERS // 2), 2)
    size = compute_lift(values).detectable * 1.05
    actual = compute_lift(values * (1 + 0.6 * size * ARMS), smallest_effect=size)
    assert actual.low < 0 and actual.detectable < size < actual.high and actual.finding == "too_early"


@pytest.mark.parametrize("user", [0, 1])
def test_lift_with_one_outlier_is_still_detected(user):
    values = np.random.default_rng(6).exponential(1 + 0.3 * ARMS)
    clean = compute_lift(values)
    values[user] = 1e9
    assert (compute_lift(values).finding, compute_lift(values).lift) == ("better", pytest.approx(clean.lift, abs=0.02))


def test_analysis_counts_inactive_users_and_events_after_each_start():
    days = pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-02", "2024-01-03"])
    dataset = make_dataset(
        {"user_id": ["a", "a", "b", "b"], "video_id": "v", "ts": days, "watch_seconds": [900, 60, 7, 40]}
    )
    second, third = dataset.cutoff - 2 * DAY, dataset.cutoff - DAY
    members = Population(np.array([0, -1, 1]), np.array([0, 0, 1]), np.array([second, second, third]))
    looks = analyze_looks(
        dataset, members, create_experiment(), {date(2024, 1, 2): third, date(2024, 1, 3): dataset.cutoff}, second
    )
    assert [look.users for look in looks] == [{"a": 2, "b": 0}, {"a": 2, "b": 1}]
    means = {
        metric: (metric_lift.control_mean, metric_lift.mean) for metric, metric_lift in looks[1].lifts["b"].items()
    }
    assert means == {"watch_seconds": (30, 40), "qualified_watches": (0.5, 1)}


def test_analysis_on_real_users_detects_injected_lift_and_imbalance(real_data):
    dataset = export_dataset(str(real_data / "kuairand"), date(2022, 5, 5))
    split = Split(dataset, list_days_between(date(2022, 4, 29), date(2022, 5, 5)), 0, 0.5)
    actual = split.analyze_looks(lift=0.2)[-1].lifts["b"]["watch_seconds"]
    assert actual.finding == "better" and actual.low < 0.2 < actual.high
    skewed = split.analyze_looks(lift=0.2, lost=0.1)[-1]
    assert (skewed.sample_ratio_passed, skewed.lifts) == (False, {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("experiment.arms.b.share=0.4", "add up to 0.9"),
        ("experiment.arms={a={share=0.5}}", "two arms"),
        ("experiment.arms={a={share=0.5},main={share=0.5}}", "main is taken"),
        ("experiment.name=a b", "experiment.name"),
        ("experiment.arms.b.settings.rankr=fm", "experiment.arms.b.settings.rankr"),
        ("experiment.arms.b.settings.timezone=UTC", "no model has this setting"),
        ("experiment.arms.b.settings.list_size=900", "pool_size"),
    ],
)
def test_invalid_experiment_settings_raise_with_cause(change, message):
    with pytest.raises(InputError, match=message):
        load_settings(overrides=["experiment={name='x',arms={a={share=0.5},b={share=0.5}}}", change])
