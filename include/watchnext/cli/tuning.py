"""Commands that measure settings against each other. Neither publishes anything."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.options import Config, Day, Json, Overrides, Source, open_workspace
from watchnext.cli.output import show, show_json
from watchnext.cli.pipeline import STOPPED_BY_CHECK


def compare(
    day: Day,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What the variant changes.")
    ] = None,
    base: Annotated[
        list[str] | None, typer.Option("--base", metavar="KEY=VALUE", help="Override a setting on both sides.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, help="Holdouts to measure on: --day's, and those just before it.")] = 1,
    each: Annotated[bool, typer.Option("--each", help="Make each --set a variant of its own.")] = False,
    lists: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score lists made elsewhere: user_id, video_id and rank.")
    ] = None,
    source: Source = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Say whether a variant, or lists made elsewhere, are better than the base settings, worse, or within noise."""
    from watchnext.tuning.compare import compare_variants, list_holdout_days
    from watchnext.tuning.external_lists import compare_lists
    from watchnext.tuning.text import format_comparison

    changes = changes or []
    # horizon_days defines the holdout, so it applies to the base and the variant alike.
    # With --lists, the lists are the variant, and every --set applies to the base.
    shared_changes = [change for change in changes if lists or change.partition("=")[0].strip() == "horizon_days"]
    variant_changes = [change for change in changes if change not in shared_changes]
    groups = [[change] for change in variant_changes] if each else [variant_changes] * bool(variant_changes)
    workspace = open_workspace(config, [*(base or []), *shared_changes], source)
    holdouts = list_holdout_days(day, days, workspace.settings.horizon_days)
    if lists:
        result = compare_lists(workspace, lists.rstrip("/").rpartition("/")[2], lists, holdouts)
    else:
        result = compare_variants(workspace, {" ".join(group): group for group in groups}, holdouts)
    if as_json:
        show_json(result)
    else:
        show(format_comparison(result))
    if any(row.leaks for row in result.rows):
        raise typer.Exit(STOPPED_BY_CHECK)


def tune(
    day: Day,
    trials: Annotated[
        int, typer.Option(min=1, help="Total count. Repeat the command with a larger one to resume.")
    ] = 30,
    splits: Annotated[int, typer.Option(min=1, help="Holdouts to search on, before --day's own.")] = 3,
    out: Annotated[Path, typer.Option(help="The settings file to write.")] = Path("tuned.toml"),
    source: Source = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Search the ranker's settings, confirm the winner on a holdout that the search never saw, and write them."""
    from watchnext.tuning import search
    from watchnext.tuning.text import format_tuning_result

    search.require_replaceable(out)
    workspace = open_workspace(config, overrides, source)
    study = search.plan_study(workspace, day, splits)
    result = search.confirm_best_trial(workspace, study, search.run_trials(workspace, study, trials))
    out.write_text(result.settings_file, encoding="utf-8")
    show(format_tuning_result(result), f"Wrote {out}.")


def register(app: typer.Typer) -> None:
    app.command()(compare)
    app.command()(tune)
