import os
import subprocess
import sys

CALLEE = """
from watchnext.numerics.kernels import kernel

@kernel
def scale(value):
    return {factor} * value
"""
CALLER = """
from callee import scale
from constants import OFFSET
from watchnext.numerics.kernels import kernel

@kernel
def transform(value):
    return scale(value) + OFFSET

print(transform(1), sum(transform.stats.cache_hits.values()))
"""


def run_caller(directory, factor, offset, **variables):
    """Returns the result of the kernel, and its number of cache hits."""
    (directory / "callee.py").write_text(CALLEE.format(factor=factor))
    (directory / "constants.py").write_text(f"OFFSET = {offset}")
    (directory / "caller.py").write_text(CALLER)
    environment = os.environ | {"NUMBA_CACHE_DIR": "", **variables}
    output = subprocess.check_output([sys.executable, "-B", "caller.py"], cwd=directory, env=environment)
    return tuple(map(int, output.split()))


def test_kernel_cache_after_change_in_another_file_recompiles(tmp_path):
    assert run_caller(tmp_path, factor=2, offset=10) == (12, 0)
    assert run_caller(tmp_path, factor=2, offset=10) == (12, 1)
    assert run_caller(tmp_path, factor=3, offset=10) == (13, 0)
    assert run_caller(tmp_path, factor=3, offset=20) == (23, 0)


def test_kernel_without_writable_cache_directory_still_runs(tmp_path):
    # A file in place of each directory, because permissions do not restrict root.
    (blocker := tmp_path / "__pycache__").touch()
    assert run_caller(tmp_path, factor=2, offset=10, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == (12, 0)
    assert not list(tmp_path.rglob("*.nbi"))
