import jax
import numpy as np
import optax
import pytest
from scipy.special import expit
from scipy.stats import norm

from watchnext.model.ranking.neural.watch_time import Mixture, compute_bucket_variances, compute_initial_outputs


@jax.jit
def fit_mixture(times, guard):
    adam = optax.adam(optax.cosine_decay_schedule(0.1, 400))

    def step(_, carry):
        gradient = jax.grad(
            lambda outputs: Mixture.from_outputs(outputs).compute_loss(times, times.var(), guard).mean()
        )(carry[0])
        updates, state = adam.update(gradient, carry[1])
        return carry[0] + updates, state

    first = np.float32(compute_initial_outputs(3))[:, None]
    return Mixture.from_outputs(jax.lax.fori_loop(0, 400, step, (first, adam.init(first)))[0])


def sample_watch_times(full_watch_times):
    rng = np.random.default_rng(0)
    return np.float32(np.where(rng.random(2000) < 0.3, rng.exponential(0.02, 2000), full_watch_times))


def test_mixture_density_has_the_analytic_mass_mean_and_tail():
    step = 1e-4
    times = (np.arange(-150_000, 150_000) + 0.5) * step
    with jax.enable_x64():
        mixture = jax.jit(Mixture.from_outputs)(np.random.default_rng(0).normal(0, 0.7, (11, 1)))
        masses, mean = (
            np.exp(jax.jit(Mixture.compute_log_density)(mixture, times)) * step,
            jax.jit(Mixture.mean)(mixture),
        )
    skip_logit, rate, log_weights, means, deviations = map(np.asarray, mixture)
    skip, watch_mass = expit(skip_logit), (np.exp(log_weights) * norm.cdf((means - 0.1) / deviations)).sum()
    assert masses.sum() == pytest.approx(1, abs=1e-5)
    assert masses @ times == pytest.approx(np.asarray(mean)[0], abs=1e-5)
    assert masses[times > 0.1].sum() == pytest.approx(
        (skip * np.exp(-rate * 0.1) + (1 - skip) * watch_mass)[0], abs=1e-5
    )


def test_initial_gaussians_are_wide_and_evenly_spaced():
    mixture = jax.jit(Mixture.from_outputs)(np.float32(compute_initial_outputs(3))[:, None])
    assert np.ravel(mixture.means) == pytest.approx([0.25, 0.5, 0.75], abs=1e-5)
    assert [*np.ravel(mixture.deviations), mixture.rate[0] / 40] == pytest.approx([0.5] * 4, abs=2e-3)


def test_mixture_fit_recovers_the_skip_rate():
    mixture = fit_mixture(sample_watch_times(np.random.default_rng(1).normal(0.6, 0.12, 2000)), 0.0)
    assert expit(mixture.skip_logit[0]) == pytest.approx(0.3, abs=0.03)
    assert mixture.rate[0] == pytest.approx(50, rel=0.15)


def test_collapse_guard_bounds_the_deviations():
    rng = np.random.default_rng(1)
    times = sample_watch_times(np.where(rng.random(2000) < 0.2, 0.5, rng.uniform(0.1, 1, 2000)))
    assert fit_mixture(times, 0.0).deviations.min() < 0.005 < 0.05 < fit_mixture(times, 1.0).deviations.min()


def test_bucket_variances_follow_the_duration_and_are_positive():
    times = np.concatenate([np.tile([0.0, 0.1], 500), np.tile([0.0, 1.0], 500), [0.3]])
    variances = compute_bucket_variances(times, np.repeat([10, 100, np.nan], [1000, 1000, 1]))
    assert variances[[0, 1000, 2000]] == pytest.approx([0.0025, 0.25, times.var()], rel=0.1)
