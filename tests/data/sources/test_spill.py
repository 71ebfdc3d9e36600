import subprocess
import sys

from watchnext.data.sources.spill import create_spill_directory

KILLED_EXPORT = """
import os, signal, sys
from watchnext.data.sources.spill import create_spill_directory
with create_spill_directory(sys.argv[1]) as directory:
    (directory / "rows").write_text("user-1")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_spill_directory_of_a_killed_export_is_removed_by_the_next(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path], check=False)
    assert len(list(tmp_path.glob("*/rows"))) == 1

    with create_spill_directory(str(tmp_path)):
        assert not list(tmp_path.glob("*/rows"))
    assert not list(tmp_path.iterdir())


def test_spill_directory_in_use_survives_another_export(tmp_path):
    with create_spill_directory(str(tmp_path)) as directory:
        (directory / "rows").write_text("user-1")
        with create_spill_directory(str(tmp_path)):
            assert (directory / "rows").exists()
