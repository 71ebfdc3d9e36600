import numpy as np

from watchnext.evaluation.randomized import Impressions, estimate_outcomes

USER_COUNT, VIDEO_COUNT = 300, 40


def simulate_impressions(rng, impressions_per_user=20):
    """A user watches with an own base rate, plus 0.3 for the videos 0 to 9. The population's base rate is 0.3."""
    user_rows = np.repeat(np.arange(USER_COUNT), impressions_per_user)
    videos = rng.integers(VIDEO_COUNT, size=len(user_rows))
    probabilities = rng.uniform(0, 0.6, USER_COUNT)[user_rows] + 0.3 * (videos < 10)
    qualified = (rng.random(len(videos)) < probabilities).astype(float)
    return Impressions(np.arange(USER_COUNT), user_rows, videos, {"qualified": qualified})


def repeat_list(videos):
    return np.tile(videos, (USER_COUNT, 1))


def test_estimate_outcomes_intervals_cover_the_true_rate_and_lead():
    rng, is_covered = np.random.default_rng(0), []
    lists = {"model": repeat_list(np.arange(10)), "other": repeat_list(np.arange(5, 15))}
    for _ in range(400):
        estimates = estimate_outcomes(simulate_impressions(rng), lists, "model")
        intervals = estimates["model"].rates, estimates["random"].rates, estimates["other"].leads
        is_covered.append(
            [
                interval["qualified"].low < expected < interval["qualified"].high
                for interval, expected in zip(intervals, (0.6, 0.375, 0.15), strict=True)
            ]
        )
    assert np.all(abs(np.mean(is_covered, axis=0) - 0.95) < 0.03)


def test_estimate_outcomes_with_few_matches_omits_the_system():
    impressions = simulate_impressions(np.random.default_rng(0), impressions_per_user=1)
    assert set(estimate_outcomes(impressions, {"model": repeat_list(np.array([3, -1]))}, "model")) == {"random"}
