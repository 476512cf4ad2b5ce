"""Rows of numbers and categories with a yes-or-no label: what DLRM learns from.

A source (`flights`, `generated`, `delimited`) yields chunks of rows. `convert` streams them into a folder of
the `cache`, once, and `rows` reads from that folder only what a rank asks for.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from hpcai_kit.base.errors import UsageError
from hpcai_kit.dlrm.data.rows import Rows, Table, collate

__all__ = ["Rows", "Table", "collate", "open_table"]


def open_table(
    data: str | os.PathLike[str] | None = None,
    label: str | None = None,
    categories: str | Iterable[str] | None = None,
    ignore: str | Iterable[str] | None = None,
) -> Table:
    """New York's flights; "flights:shuffled"; "generated:ROWS"; or a Criteo or CSV file with a `label`."""
    from hpcai_kit.dlrm.data import cache, columns, delimited, flights, generated

    choices = columns.Choices(label, _names(categories), _names(ignore))
    shuffled = data == flights.SHUFFLED
    path = None if data is None or shuffled else Path(data).expanduser()
    if path is not None and (rows := generated.rows_asked_for(path)) is None:
        return cache.opened(delimited.source(path, choices))
    if choices != columns.Choices():
        raise UsageError("label, categories and ignore name the columns of a file: give one as the data.")
    return cache.opened(flights.source(shuffled) if path is None else generated.source(rows or 0))


def _names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    names = given.split(",") if isinstance(given, str) else map(str, given or ())
    return tuple(sorted({name.strip() for name in names} - {""}))
