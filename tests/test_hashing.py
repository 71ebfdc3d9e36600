import importlib
import shutil

import pytest

from watchnext.hashing import PACKAGE_DIRECTORY, UNHASHED_PATHS, get_code_hash, hash_sources


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "watchnext", ignore=shutil.ignore_patterns("__pycache__"))


def hash_after_edit(directory, file):
    with file.open("a") as output:
        output.write("# edited\n")
    return hash_sources(directory, UNHASHED_PATHS)


def test_code_hash_in_another_directory_is_equal(package_copy):
    assert hash_sources(package_copy, UNHASHED_PATHS) == get_code_hash()


@pytest.mark.parametrize(
    "package", ["model", "dataset", "numerics", "evaluation", "pipeline", "data/snapshots", "settings"]
)
def test_code_hash_after_editing_any_model_file_changes(package_copy, package):
    sink_settings = package_copy / "settings/integrations.py"
    files = [file for file in (package_copy / package).rglob("*.py") if file != sink_settings]
    assert files
    assert len({get_code_hash(), *(hash_after_edit(package_copy, file) for file in files)}) == len(files) + 1


def test_code_hash_after_adding_a_package_changes(package_copy):
    (package_copy / "cli_model").mkdir()
    assert hash_after_edit(package_copy, package_copy / "cli_model/ranker.py") != get_code_hash()


@pytest.mark.parametrize("path", ["cli/main.py", "ui/app.py", "registry/tables.py", "errors.py"])
def test_code_hash_after_editing_an_interface_is_unchanged(package_copy, path):
    assert hash_after_edit(package_copy, package_copy / path) == get_code_hash()


@pytest.mark.parametrize("module_path", ["my_plugin.py", "my_plugin/__init__.py"])
def test_code_hash_after_editing_a_plugin_changes(tmp_path, monkeypatch, module_path):
    (metadata := tmp_path / "my_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[watchnext.features]\nmine = my_plugin:Mine\n")
    (module := tmp_path / module_path).parent.mkdir(exist_ok=True)
    hashes = {get_code_hash()}
    monkeypatch.syspath_prepend(tmp_path)
    for version in (1, 2):
        module.write_text(f"VERSION = {version}")
        importlib.invalidate_caches()
        hashes.add(get_code_hash.__wrapped__())
    assert len(hashes) == 3
