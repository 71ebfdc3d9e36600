"""The pages in a real Airflow that runs two feeds, seen through HTTP and through Chromium."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import date
from urllib.parse import quote

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.airflow import PROJECT, run_airflow
from tests.support.feed import DAY1, DAY2, DAY3, DAY4, FIXED_RULE
from tests.ui import roles
from tests.ui.pages import MARKUP, Page, open_feed_workspace
from watchnext.errors import WatchnextError
from watchnext.records import AttemptId
from watchnext.registry import attempts, experiments, live, tables
from watchnext.settings.experiments import ExperimentSettings
from watchnext.tasks.progress import record_task_start

pytestmark = [pytest.mark.deployment, pytest.mark.xdist_group("ui")]

TIMEOUT_MILLISECONDS = 180_000  # milliseconds; it only ends a hang
PARAMETERS = {"feed": "default", "dag_id": "watchnext_daily"}


@pytest.fixture(scope="module")
def served_feed(markup_feed, tmp_path_factory, module_postgres_url):
    """Version 1, of DAY1, is live in a PostgreSQL registry."""
    feed = markup_feed.copy(tmp_path_factory.mktemp("served") / "feed")
    feed.extra_variables["WATCHNEXT_DATABASE_URL"] = module_postgres_url
    assert feed.run(DAY1) == "published"
    return feed


@pytest.fixture(scope="module")
def airflow(served_feed):
    """The daily DAG has run DAY2, and held version 2. The tests that change the feed depend on their order."""
    project = served_feed.directory / "project"
    shutil.copytree(PROJECT / "plugins", project / "plugins")
    (settings_directory := project / "dags" / "watchnext_feeds").mkdir(parents=True)
    for kind in ("daily", "promote"):
        shutil.copy(PROJECT / "dags" / f"watchnext_{kind}.py", project / "dags")
    served_feed.configure(served_feed.plant_leak(DAY2))
    shutil.copy(served_feed.directory / "feed.toml", settings_directory)
    (settings_directory / "kids.toml").write_text('feed = "kids"')
    variables = served_feed.variables | {
        "AIRFLOW__CORE__AUTH_MANAGER": roles.AUTH_MANAGER,
        "AIRFLOW__FAB__AUTH_RATE_LIMITED": "false",
        "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "1",
        "PYTHONPATH": f"{PROJECT}:{PROJECT / 'include'}",
    }

    def create_users(local):
        subprocess.run([sys.executable, "-m", roles.__name__], env=local.environment, check=True)

    home, components = served_feed.directory / "airflow", ["api-server", "scheduler"]
    with run_airflow(home, project, components, create_users, **variables) as running:
        running.local.call("dags", "reserialize")
        with pytest.raises(WatchnextError, match="Version 2 was held"):
            running.local.call("dags", "test", "watchnext_daily", "--conf", json.dumps({"day": DAY2, "wait": False}))
        yield running


@pytest.fixture(scope="module")
def addresses(airflow):
    """One for every route, read from the app so that a new route cannot be forgotten."""
    code = "from watchnext.ui.app import app; print([route.path for route in app.routes])"
    process = subprocess.run(
        [sys.executable, "-c", code], env=airflow.local.environment, capture_output=True, check=True
    )
    paths = json.loads(process.stdout.splitlines()[-1].replace(b"'", b'"'))
    return [f"/watchnext{path.format(**PARAMETERS)}?action=unpin" for path in paths]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def get_password(airflow, user):
    return json.loads(airflow.local.password_file.read_text())[user]


@contextmanager
def open_client(airflow, user=None):
    with httpx.Client(base_url=airflow.local.url, trust_env=False, timeout=120, follow_redirects=True) as http:
        if user:
            login = http.post("/auth/token", json={"username": user, "password": get_password(airflow, user)})
            http.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        yield http


def create_page(browser):
    context = browser.new_context(
        viewport={"width": 1400, "height": 900}, color_scheme="light", reduced_motion="reduce"
    )
    context.set_default_timeout(TIMEOUT_MILLISECONDS)
    return context.new_page()


def submit_login(page, airflow, user):
    page.locator("[name=username]").fill(user)
    page.locator("[name=password]").fill(get_password(airflow, user))
    page.locator("[type=submit]").click()


def log_in(browser, airflow, user):
    page = create_page(browser)
    page.goto(airflow.local.url)
    submit_login(page, airflow, user)
    page.get_by_role("link", name="watchnext", exact=True).click()
    return page, page.frame_locator("iframe")


def open_page(context, airflow, path):
    page = context.new_page()
    page.goto(f"{airflow.local.url}/watchnext/feeds/default{path}")
    return page


def submit_form(page):
    page.get_by_label("Reason").fill("a test")
    page.get_by_role("button", name="Trigger").click()
    return page.get_by_role("status")


@pytest.fixture(scope="module")
def admin_context(browser, airflow):
    page = create_page(browser)
    page.goto(f"{airflow.local.url}/api/v2/auth/login?next=/watchnext/")
    submit_login(page, airflow, "admin")
    expect(page.get_by_role("link", name="Overview")).to_be_visible()
    return page.context


@pytest.mark.parametrize(("user", "status"), [(None, 401), ("outsider", 403), ("admin", 200)])
def test_routes_require_permission_to_read_the_dag(airflow, addresses, user, status):
    with open_client(airflow, user) as http:
        responses = [http.get(address) for address in addresses]

    assert len(responses) > 5 and {response.status_code for response in responses} == {status}
    assert any("Version" in response.text for response in responses) == (status == 200)


def test_user_page_with_read_permission_only_is_forbidden(airflow, addresses):
    with open_client(airflow, "viewer") as http:
        forbidden = [address for address in addresses if http.get(address).status_code != 200]
        assert "permission to edit" in http.get("/watchnext/feeds/default/user?id=u1").text
    assert forbidden == ["/watchnext/feeds/default/user?action=unpin"]


def test_routes_reject_post(airflow, addresses):
    assert {airflow.api.post(address).status_code for address in addresses} == {405}


def test_feeds_with_different_roles_are_isolated(airflow):
    with open_client(airflow, "viewer") as viewer:
        assert "kids" not in viewer.get("/watchnext/").text
        for address in ("feeds/kids", "feeds/kids/user?id=1", "dags/watchnext_promote_kids"):
            assert viewer.get(f"/watchnext/{address}").status_code == 403

    with open_client(airflow, "kids_operator") as operator:
        assert operator.get("/watchnext/").url.path == "/watchnext/feeds/kids"
        assert operator.get("/watchnext/feeds/kids/user").status_code == 200
        for address in ("feeds/default", "feeds/default/progress", "dags/watchnext_daily"):
            assert operator.get(f"/watchnext/{address}").status_code == 403
        assert operator.post("/api/v2/dags/watchnext_promote/dagRuns", json={"logical_date": None}).status_code == 403

    assert "/watchnext/feeds/kids" in Page(airflow.api.get("/watchnext/feeds/default").text).links
    assert "No day has run yet" in airflow.api.get("/watchnext/feeds/kids").text


@pytest.mark.parametrize(
    ("address", "status"),
    [(f"run?day={quote(MARKUP)}", 400), (f"form?action={quote(MARKUP)}", 400), ("user?id=%00", 400), ("x", 404)],
)
def test_invalid_address_returns_an_error_page(airflow, address, status):
    response = airflow.api.get(f"/watchnext/feeds/default/{address}")
    assert response.status_code == status and Page(response.text).find("h1")


def test_server_without_the_settings_files_shows_an_error_instead_of_using_defaults(airflow, served_feed):
    directory, config_path = airflow.local.project / "dags" / "watchnext_feeds", served_feed.directory / "feed.toml"
    hidden_directory, config = directory.rename(directory.with_name("hidden")), config_path.read_text()
    config_path.write_text("")  # the server's WATCHNEXT_CONFIG
    try:
        responses = {name: airflow.api.get(f"/watchnext/feeds/{name}") for name in ("default", "kids")}
    finally:
        hidden_directory.rename(directory)
        config_path.write_text(config)

    for name, response in responses.items():
        assert response.status_code == 500 and f"cannot see the settings of feed {name}" in response.text


def test_plugin_import_loads_no_page_module(airflow):
    code = (
        "import sys, airflow.plugins_manager; before = set(sys.modules); import watchnext_ui; "
        "print(*sorted(set(sys.modules) - before))"
    )
    environment, plugins = airflow.local.environment, airflow.local.project / "plugins"
    process = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=plugins, capture_output=True, check=True
    )

    added = set(process.stdout.decode().splitlines()[-1].split())
    assert added - {"watchnext"} == {"watchnext.ui", "watchnext.ui.links", "watchnext.ui.plugin", "watchnext_ui"}


def test_held_model_is_found_from_its_task_and_released_through_the_form(airflow, served_feed, browser):
    page, frame = log_in(browser, airflow, "admin")
    expect(frame.get_by_role("heading", name=f"Version 2 was held on {DAY2}")).to_be_visible()
    expect(frame.locator("html")).to_have_css("color-scheme", "light")

    (run,) = airflow.get("dags/watchnext_daily/dagRuns")["dag_runs"]
    page.goto(f"{airflow.local.url}/dags/watchnext_daily/runs/{run['dag_run_id']}/tasks/held")
    page.get_by_role("link", name="Open in watchnext").last.click()
    expect(frame.get_by_role("heading", name="Version 2 was held: its gain may come from a leak")).to_be_visible()
    frame.get_by_role("link", name="Release version 2").click()
    frame.get_by_label("Reason").fill(MARKUP)
    frame.get_by_role("button", name="Trigger").click()
    expect(frame.get_by_role("status")).to_contain_text("is paused")

    airflow.unpause("watchnext_promote")
    with open_client(airflow, "viewer") as viewer:
        address = frame.locator("form").get_attribute("data-api") + "/dagRuns"
        assert viewer.post(address, json={"logical_date": None}).status_code == 403
    frame.get_by_role("button", name="Trigger").click()
    expect(frame.get_by_role("status")).to_contain_text(f"Done. Version 2 is live with lists of {DAY2}")
    frame.get_by_role("link", name="See what is live").click()

    expect(frame.get_by_role("link", name="Version 2", exact=True)).to_be_visible()
    expect(frame.get_by_role("row", name="promote version 2")).to_contain_text(f"admin{MARKUP}")
    assert served_feed.live() == (2, DAY2)
    logged = airflow.get("eventLogs", dag_id="watchnext_promote", event="trigger_dag_run", owner="admin")
    assert logged["total_entries"] == 1

    page.emulate_media(color_scheme="dark")
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    frame.get_by_role("link", name="Open the daily DAG").first.click()
    expect(page).to_have_url(f"{airflow.local.url}/dags/watchnext_daily")
    expect(page.get_by_test_id("trigger-dag-button")).to_be_visible()


def test_logged_out_visitor_logs_in_and_returns_to_the_page(airflow, browser):
    page = create_page(browser)
    page.goto(f"{airflow.local.url}/watchnext/feeds/default/run?day={DAY1}")
    page.get_by_role("link", name="Log in").click()
    submit_login(page, airflow, "viewer")

    expect(page.get_by_role("heading", name="Version 1 went live.")).to_be_visible()


@pytest.mark.parametrize("path", ["", f"/run?day={DAY2}", "/form?action=rollback"])
def test_page_on_a_phone_keeps_check_details_on_screen(airflow, admin_context, path):
    page = open_page(admin_context, airflow, path)
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")

    right_edges = page.locator("h1, .detail").evaluate_all("cells => cells.map(c => c.getBoundingClientRect().right)")
    assert max(right_edges) <= 390 and page.evaluate("document.documentElement.scrollWidth") <= 390
    cells = page.locator(".stacked td")
    assert cells.evaluate_all("cells => cells.every((cell) => cell.scrollWidth <= cell.clientWidth + 1)")
    assert page.locator("section").evaluate_all("items => items.every((item) => item.scrollWidth <= item.clientWidth)")
    feeds_box, pages_box = (page.get_by_role("navigation", name=name).bounding_box() for name in ("Feeds", "Pages"))
    assert feeds_box["y"] < pages_box["y"]  # beside the product name, not on a third row


def test_overview_on_a_phone_shows_the_chart(airflow, admin_context):
    page = open_page(admin_context, airflow, "")
    page.set_viewport_size({"width": 390, "height": 800})

    assert page.locator("svg .dot.published").last.is_visible()


@pytest.mark.parametrize(
    ("query", "reason"),
    [("action=unpin", "No model is pinned"), ("action=rollback&version=99", "no model version 99")],
)
def test_form_that_cannot_apply_shows_the_reason_and_no_button(airflow, admin_context, query, reason):
    page = open_page(admin_context, airflow, f"/form?{query}")

    expect(page.get_by_text(reason)).to_be_visible()
    expect(page.get_by_role("button")).to_have_count(0)


def test_stale_form_is_refused_by_the_page_and_by_the_dag(airflow, served_feed, admin_context):
    first_tab, second_tab = (open_page(admin_context, airflow, "/form?action=rollback") for _ in range(2))
    expect(first_tab.get_by_text(f"Its stored lists of {DAY2} return at once")).to_be_visible()
    stale_html = second_tab.content()
    served_feed.cli("rollback", "--reason", "from a shell")
    served_feed.cli("unpin")

    expect(submit_form(first_tab)).to_contain_text("Not started. The feed has changed")
    # As if the change had come between the page's own check and the DAG run.
    second_tab.route(second_tab.url, lambda route: route.fulfill(body=stale_html, content_type="text/html"))
    result = submit_form(second_tab)
    expect(result).to_contain_text("Failed. The feed has changed")
    expect(result).to_have_class("result bad")
    assert served_feed.json("status")["live"]["pinned_at"] is None


def test_unpin_form_with_failure_after_the_action_says_that_it_was_applied(airflow, served_feed, admin_context):
    served_feed.cli("rollback", "--to", "1", "--reason", "from a shell")
    page = open_page(admin_context, airflow, "")
    page.get_by_role("link", name="Unpin").click()

    def report_run_as_failed(route):
        run = route.fetch().json()
        route.fulfill(json=run | {"state": run["state"].replace("success", "failed")})

    page.route("**/dagRuns/*", report_run_as_failed)
    result = submit_form(page)

    expect(result).to_have_class("result rejected")
    expect(result).to_contain_text("A later task of the DAG run failed.")
    assert served_feed.json("status")["live"]["pinned_at"] is None


def test_user_page_blocks_a_video_through_the_form(airflow, served_feed, admin_context):
    video_id = served_feed.json("recommend", MARKUP)["videos"][0]["video_id"]
    page = open_page(admin_context, airflow, f"/user?id={quote(MARKUP)}")
    page.get_by_role("link", name=f"Block {video_id}", exact=True).click()

    result = submit_form(page)

    expect(result).to_contain_text("Done. Blocked 1 video")
    expect(result).to_have_class("result good")
    assert served_feed.json("status")["blocked"] == [video_id]


def test_accept_form_follows_the_rerun_which_announces_once(airflow, served_feed, admin_context):
    served_feed.configure(FIXED_RULE)
    shutil.copy(served_feed.directory / "feed.toml", airflow.local.project / "dags" / "watchnext_feeds")
    served_feed.lose_most_of(DAY3)
    assert served_feed.run(DAY3) == "bad_data"
    airflow.unpause("watchnext_daily")
    page = open_page(admin_context, airflow, f"/run?day={DAY3}")
    page.get_by_role("link", name="Accept the data").click()

    result = submit_form(page)

    expect(result).to_contain_text(f"In progress. Accepted from {DAY3} until")
    expect(result).to_contain_text("Done.")
    expect(result).to_contain_text(f"{DAY3} ended as published")
    assert served_feed.live()[1] == DAY3
    (run,) = airflow.get("dags/watchnext_daily/dagRuns", run_id_pattern="accepted")["dag_runs"]
    clear_options = {"dag_run_id": run["dag_run_id"], "task_ids": ["announce"], "only_failed": False, "dry_run": False}
    airflow.post("dags/watchnext_daily/clearTaskInstances", **clear_options)
    assert airflow.finish("watchnext_daily", run["dag_run_id"])["announce"] == "skipped"
    assert (
        airflow.get("assets/events", source_dag_id="watchnext_daily", source_run_id=run["dag_run_id"])["total_entries"]
        == 1
    )
    assert [attempt["state"] for attempt in served_feed.json("report")["attempts"]] == ["bad_data", "published"]


def test_run_page_after_a_rerun_keeps_the_bad_data_verdict(airflow, admin_context):
    page = open_page(admin_context, airflow, f"/run?day={DAY3}")
    page.get_by_role("link", name="Attempt 1").click()

    expect(page.get_by_role("heading", name="The export looks broken")).to_be_visible()
    expect(page.get_by_text("This day ran again later, and the last attempt ended as published.")).to_be_visible()
    expect(page.locator("a[href*='/form']")).to_have_count(0)


@pytest.fixture(scope="module")
def backfill_report(airflow, served_feed):
    """DAY1 has run again after a later day went live, with thresholds that `%g` would print with an exponent."""
    assert served_feed.run(DAY1, "data_checks.max_volume=12611", "data_checks.min_volume=1.2e-5") == "archived"
    return served_feed.json("report", "--day", DAY1)


def test_run_page_after_a_backfill_says_published_and_ran_again(airflow, admin_context, backfill_report):
    page = open_page(admin_context, airflow, f"/run?day={DAY1}")
    banner = page.locator(".banner")

    expect(banner).to_contain_text("Version 1 went live.")
    expect(banner).to_contain_text(f"Version {backfill_report['live_version']} is live now.")
    expect(banner).to_contain_text("This day ran again later")
    page.get_by_role("link", name="Attempt 2").click()
    expect(banner).to_contain_text("This day was published earlier. This rerun changed no list.")
    expect(page.get_by_role("link", name="Roll back")).to_have_count(0)  # this attempt's model never served


def test_run_page_shows_figures_without_exponents_and_counts_skipped_checks(airflow, admin_context, backfill_report):
    page = open_page(admin_context, airflow, f"/run?day={DAY1}&key={backfill_report['attempt_key']}")
    checks = backfill_report["checks"]
    measured_count = sum(check["figure"] is not None for check in checks)

    page.get_by_text(f"of {measured_count} checks passed, {len(checks) - measured_count} skipped").click()

    expect(page.get_by_role("row", name=re.compile("^volume "))).to_contain_text(re.compile(r"12,611|0\.000012"))
    assert not re.search(r"\de[+−-]\d", " ".join(page.locator(".checks").all_inner_texts()))


def test_run_page_shows_the_last_funnel_stage_and_each_retrievers_recall(airflow, served_feed, admin_context):
    evaluation = served_feed.json("report", "--day", DAY2)["evaluation"]

    page = open_page(admin_context, airflow, f"/run?day={DAY2}")

    for name in ("top_20", *evaluation["pool_share"]):
        row_name = f"{name.replace('top_20', 'top 20 20')} {evaluation['coverage'][name]:.1%}"
        expect(page.get_by_role("row", name=row_name).first).to_be_visible()


def test_run_page_names_the_noise_floor_beside_an_interval_that_excludes_zero(
    airflow, served_feed, admin_context, backfill_report
):
    key = backfill_report["attempt_key"]
    with open_feed_workspace(served_feed).registry.locked() as db:
        evaluation = attempts.find_result(db, key=key).evaluation
        level, floor = evaluation["metrics"]["popularity"]["all"]["ndcg20"], evaluation["noise_floors"]["popularity"]
        # The simulated log does not reliably give a difference between zero and the floor.
        evaluation["differences"]["popularity"]["all"] = {"mean": floor / 2, "low": floor / 4, "high": floor * 3 / 4}
        db.update(tables.attempts, tables.attempts.c.key == key, evaluation=evaluation)

    page = open_page(admin_context, airflow, f"/run?day={DAY1}&key={key}")

    tile = page.locator(".tiles section", has_text="Against popularity")
    expect(tile).to_contain_text(f"below the noise floor of {floor / level:.1%}")
    expect(tile.locator(".figure")).to_have_class("figure even")


@pytest.fixture
def running_experiment(airflow, served_feed):
    """Arm b of experiment `trial` has a list set for the live day, and none for an earlier day."""
    registry = open_feed_workspace(served_feed).registry
    settings = ExperimentSettings(name="trial", arms={"a": {"share": 0.5}, "b": {"share": 0.5}})
    with registry.locked() as db:
        main_set = live.get_latest_served_set(db)._asdict()
        columns = {name: value for name, value in main_set.items() if name != "id"} | {"arm": "b"}
        (set_id,) = db.column(tables.list_sets.insert().values(columns).returning(tables.list_sets.c.id))
        experiments.serve(db, settings, {"b": set_id})
    yield settings
    with registry.locked() as db:
        experiments.serve(db, ExperimentSettings(), {})
        db.delete(tables.list_sets, tables.list_sets.c.id == set_id)


def test_rollback_form_says_that_it_ends_the_running_experiment(airflow, admin_context, running_experiment):
    page = open_page(admin_context, airflow, "")
    page.get_by_role("link", name="Roll back…").click()

    effects = page.locator(".effects")
    expect(effects).to_contain_text(f"return at once, in place of the lists of {DAY3}.")
    expect(effects).to_contain_text(f"This ends the running read of experiment {running_experiment.name}, because")


def test_failed_export_of_published_day_is_shown_on_the_form_and_the_tasks_tab(airflow, served_feed, admin_context):
    overview = open_page(admin_context, airflow, "")
    expect(overview.get_by_role("link", name="Run it without waiting")).to_be_visible()  # the scheduled run
    served_feed.edit_events(lambda events: events.drop(columns="video_id"))
    page = open_page(admin_context, airflow, f"/form?action=run&day={DAY1}&wait=false")
    page.get_by_role("button", name="Trigger").click()

    expect(page.get_by_role("status")).to_contain_text(f"Failed. {DAY1} failed at export")
    run_path = page.get_by_role("link", name="Open the DAG run").get_attribute("href")
    page.goto(f"{airflow.local.url}{run_path}/tasks/export")
    page.get_by_role("link", name="Open in watchnext").last.click()
    banner = page.frame_locator("iframe").get_by_role("alert")
    expect(banner).to_contain_text("This run failed at export.")
    expect(banner).to_contain_text("video_id")


def test_calendar_shows_unfinished_days_and_reaches_outside_the_history(airflow, served_feed, admin_context):
    record_task_start(open_feed_workspace(served_feed), AttemptId("command"), date.fromisoformat(DAY4), "train")
    expect(open_page(admin_context, airflow, "").locator(".month .waiting")).to_have_count(1)  # the scheduled run

    page = open_page(admin_context, airflow, f"?until={DAY4}")

    expect(page.locator(".month abbr")).to_have_text(["Mo", "Tu", "We", "Th", "Fr", "Sa", "Su"])
    for day, state in {DAY1: "failed", DAY3: "published", DAY4: "running"}.items():
        expect(page.get_by_title(f"{day}: {state}")).to_be_visible()
    page.get_by_role("link", name="Later").click()
    expect(page.get_by_role("heading", name="February 2024")).to_be_visible()
    page.go_back()
    page.get_by_role("link", name="Earlier").click()
    page.get_by_title("2023-12-05").click()
    expect(page.get_by_role("heading", name="2023-12-05 has not run")).to_be_visible()
