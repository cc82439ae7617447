"""A DuckDB connection with a view for each table of a run."""

import glob
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

from receipt_audit.errors import StorageError, UsageError
from receipt_audit.storage import files
from receipt_audit.storage.runs import Run

Row = dict[str, Any]

_SETTINGS: dict[str, Any] = {
    # DuckDB would otherwise download an extension to open an address that a query names.
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "700MB",
}


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection

    def attach(self, name: str, addresses: list[str]) -> None:
        """Make a view over Parquet parts. Object stores are read through Arrow, as `run` does."""
        if files.is_remote(addresses[0]):
            from pyarrow import dataset

            system, paths = files.remote(addresses[0])[0], [files.remote(a)[1] for a in addresses]
            self.connection.register(name, dataset.dataset(paths, filesystem=system))
        else:
            patterns = ", ".join(literal(glob.escape(address)) for address in addresses)
            self.connection.execute(
                f"CREATE VIEW {name} AS FROM read_parquet([{patterns}], hive_partitioning = false)"
            )

    def rows(self, sql: str, **parameters: Any) -> list[Row]:
        return list(self.stream(sql, **parameters))

    def stream(self, sql: str, **parameters: Any) -> Iterator[Row]:
        result = self.connection.execute(sql, parameters)
        names = [column[0] for column in result.description]
        while batch := result.fetchmany(4096):
            yield from (dict(zip(names, row, strict=True)) for row in batch)

    def users_select(self, sql: str) -> str:
        """Return a user's query, once it is known to be a single one that only reads."""
        statements = self.connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise UsageError("give one SELECT query; the tables of a run cannot be changed")
        return sql


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def connect(run: Run, *, users_sql: bool = False) -> Iterator[Database]:
    """With `users_sql`, an error in a query is the user's to mend, and not a bug of ours."""
    with tempfile.TemporaryDirectory(prefix="receipt-audit-") as spill:
        connection = duckdb.connect(config=_SETTINGS | {"temp_directory": spill})
        try:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            database = Database(connection)
            try:
                for table in {path.partition("/")[0] for path in run.manifest.parts if "/" in path}:
                    database.attach(table, list(run.parts(table)))
            except (duckdb.Error, OSError) as error:
                raise StorageError(f"cannot read run {run.id}: {_first_line(error)}") from None
            yield database
        except duckdb.Error as error:
            if users_sql:
                raise UsageError(_first_line(error)) from None
            if isinstance(error, duckdb.IOException | duckdb.InvalidInputException):
                raise StorageError(f"cannot read run {run.id}: {_first_line(error)}") from None
            raise
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # How DuckDB passes on Ctrl-C.
                raise KeyboardInterrupt from None
            raise
        finally:
            connection.close()


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())
