from tests.support.feed import DAY2
from watchnext.settings import load_settings


def test_tune_dag_resumes_stored_trials_and_keeps_live_lists(feed):
    def list_tuning_files():
        return {key: written for key, written in feed.artifacts().items() if key.startswith("tuning/")}

    feed.dag("tune", day=DAY2, trials=1, splits=1)
    (first_trial,) = [item for item in list_tuning_files().items() if "trial" in item[0]]

    outcome, _ = feed.dag("tune", day=DAY2, trials=2, splits=1)

    assert outcome.states == dict.fromkeys(("export", "search", "confirm"), "success")
    *trials, (settings_key, _) = sorted(list_tuning_files().items())
    assert len(trials) == 2 and trials[0] == first_trial
    assert load_settings(feed.home / "artifacts/default" / settings_key).list_size == 20
    assert feed.live() == (2, DAY2)
