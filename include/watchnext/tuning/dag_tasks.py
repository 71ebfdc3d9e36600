"""The tune DAG's task functions. They import lazily and exchange JSON, so DAG parsing needs no model code."""

from datetime import date

from watchnext.workspace import Workspace


def plan_study(workspace: Workspace, day: date, splits: int) -> str:
    from watchnext.tuning import search

    return search.plan_study(workspace, day, splits).model_dump_json()


def run_trials(workspace: Workspace, study: str, trials: int) -> None:
    from watchnext.tuning import search

    search.run_trials(workspace, search.Study.model_validate_json(study), trials)


def confirm_best_trial(workspace: Workspace, study: str, trials: int) -> tuple[str, str]:
    """Returns the result as text, and the key of the settings file."""
    from watchnext.reporting.report_text import render_to_string
    from watchnext.tuning import search
    from watchnext.tuning.text import format_tuning_result

    parsed_study = search.Study.model_validate_json(study)
    result = search.confirm_best_trial(workspace, parsed_study, search.run_trials(workspace, parsed_study, trials))
    return f"{render_to_string(format_tuning_result(result))}\n{result.settings_file}", parsed_study.settings_key
