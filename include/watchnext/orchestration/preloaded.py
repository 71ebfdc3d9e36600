"""`python -m watchnext.orchestration.preloaded scheduler` is `airflow scheduler` with the numeric libraries loaded.

Each task is a fork of the scheduler, or of a Celery worker, and so starts about two seconds sooner. Nothing here runs
OpenMP, which would hang in a fork. The model code itself is left out, so that a task always runs the code on disk.
"""

import importlib

LIBRARIES = "implicit.cpu.als", "lightgbm", "pandas", "pyarrow.compute", "pyarrow.parquet", "scipy.sparse"


def main() -> None:
    import numba
    from airflow.__main__ import main as airflow

    for library in LIBRARIES:
        importlib.import_module(library)
    numba.njit(lambda: 0)()  # numba loads most of itself at its first call
    airflow()


if __name__ == "__main__":
    main()
