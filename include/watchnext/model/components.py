"""The registries of pluggable components. Built-in and third-party ones are both declared as entry points."""

from collections.abc import Iterator, MutableMapping
from difflib import get_close_matches
from importlib.metadata import entry_points
from typing import Any

from propcache.api import cached_property
from pydantic import BaseModel, ValidationError

from watchnext.errors import InputError
from watchnext.settings.model import ModelSettings
from watchnext.settings.section import Section


class ComponentRegistry(MutableMapping[str, Any]):
    """Classes by name. Each is imported on first use, so that a run loads only its own components' libraries."""

    def __init__(self, group: str) -> None:
        self.group = group

    @cached_property
    def entries(self) -> dict[str, Any]:
        """An entry point, or a class that was registered by assignment."""
        entries: dict[str, Any] = {}
        for entry in entry_points(group=self.group):
            if entries.setdefault(entry.name, entry).value != entry.value:
                raise InputError(
                    f"Two installed packages declare {entry.name!r} in the entry point group {self.group}: "
                    f"{entries[entry.name].value} and {entry.value}. Rename or uninstall one."
                )
        return entries

    def require(self, name: str, setting: str | None = None) -> None:
        if name not in self.entries:
            hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(self), n=1))
            raise InputError(
                f"{f'Setting {setting}: there' if setting else 'There'} is no {name!r}.{hint} The choices are "
                f"{', '.join(self)}. If a plugin provides it (entry point group {self.group}), install that package "
                "on every worker and server."
            )

    def __getitem__(self, name: str) -> Any:
        self.require(name)
        entry = self.entries[name]
        # Once a library has imported the `importlib_metadata` backport, entry points are instances of its class.
        return entry if isinstance(entry, type) else entry.load()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __setitem__(self, name: str, component: Any) -> None:
        self.entries[name] = component

    def __delitem__(self, name: str) -> None:
        del self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.entries))

    def __len__(self) -> int:
        return len(self.entries)


RETRIEVERS = ComponentRegistry("watchnext.retrievers")
FEATURE_EXTRACTORS = ComponentRegistry("watchnext.features")
RANKERS = ComponentRegistry("watchnext.rankers")


def get_component_settings(name: str, component: type, settings: ModelSettings) -> BaseModel:
    """The component's `Settings`: the top-level table of that type, or else the table `[components.NAME]`."""
    settings_class = getattr(component, "Settings", None)
    if settings_class is None:
        return Section()
    for section in vars(settings).values():
        if type(section) is settings_class:
            return section
    return parse_settings_table(settings_class, settings.components.get(name, {}), f"components.{name}")


def parse_settings_table(settings_class: type[BaseModel], values: dict[str, Any], table: str) -> BaseModel:
    if unknown := sorted(values.keys() - settings_class.model_fields.keys()):
        raise InputError(
            f"Unknown setting {table}.{unknown[0]}. The keys are {', '.join(settings_class.model_fields)}."
        )
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        problems = (f"{table}.{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise InputError(f"Setting {'; '.join(problems)}.") from None
