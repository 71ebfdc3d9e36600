"""The DuckDB connection that reads, converts, deduplicates and sorts, under a memory limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import duckdb
import duckdb.func
import pyarrow as pa
import pyarrow.compute as pc

from watchnext.data.arrays import TIME
from watchnext.data.sources.spill import create_spill_directory
from watchnext.errors import InputError
from watchnext.numerics.parallel import get_cpu_count
from watchnext.settings import Settings

_MEGABYTES_PER_THREAD = 128


@dataclass(frozen=True)
class Engine:
    connection: duckdb.DuckDBPyConnection
    directory: Path  # for temporary files


@contextmanager
def open_engine(settings: Settings) -> Iterator[Engine]:
    source = settings.source
    with create_spill_directory(source.spill_directory) as directory:
        config: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": f"{source.memory_megabytes}MiB",
            "threads": min(get_cpu_count(), max(source.memory_megabytes // _MEGABYTES_PER_THREAD, 1)),
            "temp_directory": f"{directory}/spill",
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
            "arrow_large_buffer_size": True,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            _define_timezone_functions(connection, settings.timezone)
            connection.execute(files(__package__).joinpath("macros.sql").read_text())
            try:
                yield Engine(connection, directory)
            except duckdb.OutOfMemoryException as error:
                raise InputError(
                    f"Reading the source failed: {str(error).splitlines()[0]} Raise source.memory_megabytes "
                    f"({source.memory_megabytes}), or set source.spill_directory to a larger disk."
                ) from None
            except (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.NotImplementedException) as error:
                raise InputError(
                    f"Cannot convert the source's values: {str(error).splitlines()[0][:300]}. Check the types of its "
                    "columns, and time_format if it is set."
                ) from None


def quote_text(text: str) -> str:
    return str(duckdb.ConstantExpression(text))


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _define_timezone_functions(connection: duckdb.DuckDBPyConnection, timezone: str) -> None:
    """On microseconds since the epoch. Arrow is used because DuckDB reads a repeated local hour as the later one."""
    if timezone == "UTC":
        connection.execute("CREATE MACRO from_local(x) AS x; CREATE MACRO to_local(x) AS x")
        return

    def from_local(micros: pa.ChunkedArray) -> pa.ChunkedArray:
        times = micros.cast(pa.timestamp("us"))
        return pc.assume_timezone(times, timezone, ambiguous="earliest", nonexistent="latest").cast(pa.int64())

    def to_local(micros: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.local_timestamp(micros.cast(TIME).cast(pa.timestamp("us", timezone))).cast(pa.int64())

    bigint = connection.sqltype("BIGINT")
    for function in (from_local, to_local):
        connection.create_function(function.__name__, function, [bigint], bigint, type=duckdb.func.ARROW)
