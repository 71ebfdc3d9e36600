"""Adds the watchnext pages to the Airflow UI: a menu entry, and links from the DAGs, their runs and their tasks."""

from watchnext.ui.plugin import PagesPlugin

__all__ = ["PagesPlugin"]
