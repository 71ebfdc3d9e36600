"""Statistical comparison of arms, from one value per user."""

import math

import numpy as np
from scipy.special import chdtrc, ndtri, stdtrit

from watchnext.experiments.report import Finding, Lift
from watchnext.numerics.types import Array
from watchnext.settings.experiments import AnalysisSettings

SAMPLE_RATIO_LEVEL = 0.001
_POWER = 0.8
_CAP_QUANTILE, _CAP_MULTIPLIER = 0.99, 3
_MIN_NONZERO_COUNT = 50  # expected nonzero values per arm, for the normal approximation


def compute_sample_ratio_p(user_counts: Array, shares: Array) -> float:
    """The p-value of the chi-squared test for sample ratio mismatch."""
    if not user_counts.any():
        return 1.0
    expected = user_counts.sum() * shares
    return float(chdtrc(len(user_counts) - 1, ((user_counts - expected) ** 2 / expected).sum()))


def winsorize(values: Array) -> Array:
    """Winsorizes outliers, such as bots, at a threshold that is computed over all arms."""
    nonzero_values = values[values > 0]
    return (
        np.minimum(values, _CAP_MULTIPLIER * np.quantile(nonzero_values, _CAP_QUANTILE, method="lower"))
        if len(nonzero_values)
        else values
    )


def apply_cuped(values: Array, covariates: Array) -> Array:
    """CUPED: subtracts the linear prediction from `covariates` (users × pre-experiment covariates)."""
    if not len(values):
        return values
    centred = covariates - covariates.mean(axis=0)
    return values - centred @ np.linalg.lstsq(centred.T @ centred, centred.T @ values)[0]


def compute_lifts(
    values: Array, covariates: Array, arms: Array, arm_count: int, analysis: AnalysisSettings
) -> list[Lift]:
    """Each arm from 1 to `arm_count` - 1 against arm 0.

    Cumulative totals rule out a confidence sequence, so alpha is Bonferroni-divided among the planned looks.
    """
    values, covariates = winsorize(values), np.column_stack([winsorize(column) for column in covariates.T])
    adjusted_values, level = apply_cuped(values, covariates), analysis.alpha / analysis.days / (arm_count - 1)
    return [
        _compute_lift(values, adjusted_values, arms == 0, arms == arm, level, analysis.smallest_effect)
        for arm in range(1, arm_count)
    ]


def _compute_lift(
    values: Array, adjusted_values: Array, is_control: Array, is_treatment: Array, level: float, smallest_effect: float
) -> Lift:
    control, treatment, is_compared = (
        adjusted_values[is_control],
        adjusted_values[is_treatment],
        is_control | is_treatment,
    )
    means = {
        "control_mean": values[is_control].sum() / max(len(control), 1),
        "mean": values[is_treatment].sum() / max(len(treatment), 1),
    }
    if np.count_nonzero(values[is_compared]) * min(len(control), len(treatment)) <= _MIN_NONZERO_COUNT * (
        len(control) + len(treatment)
    ):
        return Lift(**means)
    control_mean_variance, treatment_mean_variance = (
        control.var(ddof=1) / len(control),
        treatment.var(ddof=1) / len(treatment),
    )
    if control_mean_variance + treatment_mean_variance == 0:
        return Lift(**means)
    degrees_of_freedom = (control_mean_variance + treatment_mean_variance) ** 2 / (
        control_mean_variance**2 / (len(control) - 1) + treatment_mean_variance**2 / (len(treatment) - 1)
    )
    critical_value = -stdtrit(degrees_of_freedom, level / 2)
    pooled_variance = (control.var() * len(control) + treatment.var() * len(treatment)) / (
        len(control) + len(treatment)
    )
    relative_variance = pooled_variance / values[is_compared].mean() ** 2
    # A lift scales an arm's standard error with its mean, so the minimum detectable effect is also a Fieller bound.
    detectable_bounds = _compute_fieller_interval(
        1, relative_variance / len(control), 1, relative_variance / len(treatment), critical_value + ndtri(_POWER)
    )
    bounds = _compute_fieller_interval(
        treatment.mean(), treatment_mean_variance, control.mean(), control_mean_variance, critical_value
    )
    if bounds is None or detectable_bounds is None:
        return Lift(**means)
    low, high, detectable = bounds[0] - 1, bounds[1] - 1, detectable_bounds[1] - 1
    finding: Finding = "flat" if max(detectable, high, -low) <= smallest_effect else "too_early"
    return Lift(
        **means,
        lift=treatment.mean() / control.mean() - 1,
        low=low,
        high=high,
        detectable=detectable,
        variance_removed=max(1 - adjusted_values[is_compared].var() / values[is_compared].var(), 0),
        finding="better" if low > 0 else "worse" if high < 0 else finding,
    )


def _compute_fieller_interval(
    numerator: float, numerator_variance: float, denominator: float, denominator_variance: float, critical_value: float
) -> tuple[float, float] | None:
    """Fieller's interval: every ratio r for which Welch's test does not reject `numerator` = r × `denominator`."""
    scale = denominator**2 - critical_value**2 * denominator_variance
    if denominator <= 0 or scale <= 0:
        return None
    half_width = critical_value * math.sqrt(denominator_variance * numerator**2 + numerator_variance * scale)
    return (numerator * denominator - half_width) / scale, (numerator * denominator + half_width) / scale
