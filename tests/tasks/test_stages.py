import ast
import inspect
import subprocess
import sys

from watchnext.tasks import stages

IMPORT_TASKS = """
import importlib, pkgutil, sys, watchnext.tasks
for module in pkgutil.iter_modules(watchnext.tasks.__path__, "watchnext.tasks."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


def test_stage_table_matches_the_imports_that_mypy_checks():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(stages))) if isinstance(node, ast.ImportFrom)]
    type_checked_modules = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in imports
        if node.module.startswith("watchnext")
        for alias in node.names
    }
    assert type_checked_modules == {name: getattr(stages, name).__name__ for name in stages.STAGE_MODULES}


def test_importing_every_task_module_loads_no_numeric_library():
    modules = subprocess.check_output([sys.executable, "-c", IMPORT_TASKS], text=True).split()
    assert "watchnext.tasks.daily" in modules
    assert not {"numpy", "pyarrow", "pandas", "scipy", "numba"} & set(modules)
