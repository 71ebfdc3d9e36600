import pandas as pd

from tests.support.feed import DAY2, DAY3, FIXED_RULE


def test_experiment_dag_with_sample_ratio_mismatch_fails(feed):
    assert feed.dag("experiment")[0].states == {"measure": "success", "check_split": "success"}
    groups = pd.DataFrame({"user_id": [f"u{number}" for number in range(100)], "arm": ["a"] * 90 + ["b"] * 10})
    groups.to_csv(feed.source / "assignments.csv", index=False)
    arms = "experiment.arms={a={share=0.5},b={share=0.5,settings={ranker='popularity'}}}"
    feed.configure(FIXED_RULE, "experiment.name=test", arms, "experiment.assignments.table=assignments")

    result, started = feed.dag("daily", day=DAY2, wait=False)
    assert result.states["build_arm"] == "success" and started.index("build_arm") < started.index("publish")
    feed.run(DAY3)
    result, _ = feed.dag("experiment")
    assert "do not fit their shares" in result.problems["check_split"].cause
