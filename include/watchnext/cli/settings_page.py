"""Prints docs/settings.md, including the tables that the built-in components declare."""

from watchnext.model.components import FEATURE_EXTRACTORS, RANKERS, RETRIEVERS
from watchnext.settings.model import ModelSettings
from watchnext.settings.reference import render_settings_page


def build_settings_page() -> str:
    top_level_classes = {field.annotation for field in ModelSettings.model_fields.values()}
    component_tables = {
        f"components.{name}": component.Settings
        for registry in (RETRIEVERS, FEATURE_EXTRACTORS, RANKERS)
        for name, component in registry.items()
        if component.__module__.startswith("watchnext.")
        and hasattr(component, "Settings")
        and component.Settings not in top_level_classes
    }
    return render_settings_page(component_tables)


if __name__ == "__main__":
    print(build_settings_page(), end="")
