"""Reads a page as a browser would, without one."""

from datetime import date
from html.parser import HTMLParser

from watchnext.settings import load_settings
from watchnext.ui.links import Links
from watchnext.ui.overview import render_overview_page
from watchnext.ui.run import render_run_page
from watchnext.workspace import Workspace

MARKUP = """'"><marquee>[red]{{7*7}}&amp;"""
INLINE_TAGS = ("wbr", "time")
DAG_IDS = {kind: f"watchnext_{kind}" for kind in ("daily", "promote", "experiment", "deliver")}
LINKS = Links("/airflow", "default", DAG_IDS, [])


def open_feed_workspace(feed):
    return Workspace(load_settings(feed.directory / "feed.toml"), feed.home, feed.variables["WATCHNEXT_DATABASE_URL"])


def read_overview(feed, **options):
    return Page(render_overview_page(open_feed_workspace(feed), LINKS, **options))


def read_run_page(feed, day, key=None, **options):
    return Page(render_run_page(open_feed_workspace(feed), LINKS, date.fromisoformat(day), key, **options))


def get_day_states(page):
    """From the calendar, without the days outside the feed's history."""
    states = dict(link["title"].split(": ") for link in page.find("a") if "title" in link)
    return {day: state for day, state in states.items() if state != "not run"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.chunks = [], []
        self.feed(html)
        assert not self.find("marquee"), "someone's text became markup"

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.chunks.append("" if tag in INLINE_TAGS else " ")

    def handle_endtag(self, tag):
        self.chunks.append("" if tag in INLINE_TAGS else " ")

    def handle_data(self, data):
        if self.cdata_elem not in ("script", "style"):
            self.chunks.append(data)

    @property
    def text(self):
        return " ".join("".join(self.chunks).split())

    @property
    def links(self):
        return [link["href"] for link in self.find("a") if "href" in link]

    def find(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]
