"""Short content hashes, which name artifacts and identify what changed between two runs."""

import hashlib
import json
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parent
_MODEL_ENTRY_POINT_GROUPS = ("watchnext.retrievers", "watchnext.features", "watchnext.rankers")

# A denylist, so that a new or moved module is hashed by default. Editing these must not retrain any model.
UNHASHED_PATHS = (
    "api",
    "checks",
    "cli",
    "data/simulation.py",
    "data/sources",  # their output is hashed as the snapshot id
    "database_location.py",
    "delivery",
    "erased_users.py",
    "errors.py",
    "experiments",
    "extras.py",
    "orchestration",
    "project",
    "redaction.py",
    "registry",
    "reporting",
    "serving",
    "settings/integrations.py",
    "storage",
    "tasks",
    "testing",
    "tuning",
    "ui",
    "workspace.py",
)


def compute_digest(value: Any) -> str:
    """Hash bytes or any JSON-serializable value."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:20]


def hash_sources(directory: Path, excluded_paths: tuple[str, ...] = ()) -> str:
    """Hash the relative path and content of each Python file under `directory`."""
    paths = sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*.py"))
    excluded_prefixes = tuple(f"{path}/" for path in excluded_paths)
    included_paths = [path for path in paths if not f"{path}/".startswith(excluded_prefixes)]
    return compute_digest({path: compute_digest((directory / path).read_bytes()) for path in included_paths})


@cache
def get_code_hash() -> str:
    """Identifies all code that can change a model, its metrics or its lists."""
    package_hash, plugin_hashes = hash_sources(PACKAGE_DIRECTORY, UNHASHED_PATHS), hash_plugin_sources()
    return compute_digest([package_hash, plugin_hashes]) if plugin_hashes else package_hash


def hash_plugin_sources() -> dict[str, list[str]]:
    """By top-level package, for every other package that declares a model component. None of them is imported."""
    installed = entry_points()
    modules = (entry.module for group in _MODEL_ENTRY_POINT_GROUPS for entry in installed.select(group=group))
    hashes = {}
    for package in {module.partition(".")[0] for module in modules} - {"watchnext"}:
        if (spec := find_spec(package)) and spec.submodule_search_locations:
            hashes[package] = [hash_sources(Path(directory)) for directory in spec.submodule_search_locations]
        elif spec and spec.origin:
            hashes[package] = [compute_digest(Path(spec.origin).read_bytes())]
    return hashes
