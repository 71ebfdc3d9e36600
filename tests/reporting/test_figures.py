import pytest

from watchnext.records import Check
from watchnext.reporting.figures import format_figure, summarize_checks


@pytest.mark.parametrize(
    ("value", "text"),
    [(12611, "12,611"), (999.96, "1000"), (0.000012346, "0.00001235"), (-0.005, "-0.005"), (1e-17, "0"), (None, "")],
)
def test_format_figure_never_uses_an_exponent(value, text):
    assert format_figure(value) == text


def test_summarize_checks_does_not_count_skipped_checks_as_passed():
    results = [(True, 1), (True, None), (False, 2), (False, None)]
    checks = [Check(name="check", passed=passed, figure=figure, threshold=1, detail="") for passed, figure in results]

    assert [check.model_dump()["status"] for check in checks] == ["passed", "skipped", "failed", "failed"]
    assert summarize_checks(checks) == "1 of 3 checks passed, 1 skipped"
