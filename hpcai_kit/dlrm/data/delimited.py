"""A text file of rows, however it was saved: zipped or not, any usual separator, a title above the header."""

import bz2
import csv
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.text_files import find_header, open_text
from hpcai_kit.dlrm.data.columns import Choices, Layout, bad_rows, composed, criteo_names, label_column
from hpcai_kit.dlrm.data.convert import Chunk, Source

MAX_COLUMNS = 500  # DLRM takes the dot product of every pair of categories
LONGEST_LINE = 2**17  # characters
_CHUNK_FIELDS, _CHUNK_CHARACTERS = 400_000, 2**23  # a chunk ends at whichever comes first
_TOP_LINES = 50  # in which the header is looked for
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, b"\xfd7zXZ": lzma.open}


def source(path: Path, choices: Choices) -> Source:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; give one file.")
    if not path.is_file():
        raise UsageError(f"{path} is not a plain file." if path.exists() else f"There is no file {path}.")
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, astuple(choices)]
    return Source(path.name, identity, lambda: _chunks(path, choices))


def _chunks(path: Path, choices: Choices) -> Iterator[Chunk]:
    with _text(path) as (text, raw):
        lines = Lines(text, path)
        top = list(islice(lines, _TOP_LINES))
        separator, skipped, names = _header(path, top, choices)
        size, layout = os.fstat(raw.fileno()).st_size, None
        for texts, line_numbers in _rows(lines, chain(top[skipped:], lines), skipped, separator, names):
            if not lines.ascii:
                texts = list(map(composed, texts))
            fields = np.array(texts, dtype=object).reshape(len(line_numbers), len(names))
            layout = layout or Layout(path, names, fields, choices)
            yield layout.chunk(fields, line_numbers, done=raw.tell() / size)


@contextmanager
def _text(path: Path) -> Iterator[tuple[IO[str], IO[bytes]]]:
    """The file's text, and the file itself, whose position says how far the reading is."""
    try:
        with ExitStack() as stack:
            raw = stack.enter_context(path.open("rb"))
            data: Any = raw
            for mark, unpack in _COMPRESSED.items():
                if re.match(mark, raw.peek()):
                    data = stack.enter_context(unpack(raw))
            if raw.peek().startswith(b"PK\3\4"):
                data = stack.enter_context(_only_member(path, stack.enter_context(zipfile.ZipFile(raw))))
            start = data.peek(4096)[:4096]
            # A category need only differ from the others, so bytes that are not UTF-8 do no harm.
            text = open_text(data, "backslashreplace")
            if text.encoding == "utf-8" and (b"\0" in start or start.startswith(b"PAR1")):
                raise UsageError(f"{path} is not text. Unpack it if it is an archive, or save it as CSV.")
            yield text, raw
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def _only_member(path: Path, archive: zipfile.ZipFile) -> IO[bytes]:
    files = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
    if len(files) != 1 or files[0].flag_bits & 1:
        raise UsageError(f"{path} is a workbook, or an archive of several or locked files. Give one CSV.")
    return archive.open(files[0])


class Lines:
    """Counts what has been read, and refuses a line that would not end."""

    def __init__(self, text: IO[str], path: Path) -> None:
        self.text, self.path, self.count, self.characters = text, path, 0, 0
        self.ascii = True  # so far

    def __iter__(self) -> Iterator[str]:
        while line := self.text.readline(LONGEST_LINE + 1):
            self.count += 1
            self.characters += len(line)
            self.ascii &= line.isascii()
            if len(line) > LONGEST_LINE:
                raise UsageError(f"{self.path}, line {self.count}: over {LONGEST_LINE:,} characters long.")
            yield line


def _header(path: Path, top: list[str], choices: Choices) -> tuple[str, int, list[str]]:
    """The separator, how many lines come before the first row, and the columns' names."""

    def score(
        fields: list[str],
    ) -> tuple[bool, int]:  # a title may hold the label's name too, but is narrower
        if len(fields) > MAX_COLUMNS:
            raise UsageError(f"{path} has {len(fields):,} columns; the most is {MAX_COLUMNS}.")
        width = sum(map(bool, fields))
        return width > 1 and label_column(fields, choices.label) is not None, width

    number, separator, widest = find_header(top, score)
    if score(widest)[0]:
        return separator, number + 1, widest
    number, separator, fields = find_header(top, lambda fields: bool(criteo_names(path, fields)))
    if names := criteo_names(path, fields):
        return separator, number, names
    widest = [field for field in widest if field]
    if len(widest) < 2:
        raise UsageError(f"{path} has no columns separated by commas, tabs, semicolons or bars.")
    problem = f"has no column {choices.label!r}" if choices.label else "is not in Criteo's format"
    raise UsageError(
        f'{path} {problem}. Name the column to predict with label= or --label, as "clicked" or "rating>=8". '
        f"Its columns seem to be: {', '.join(name[:40] for name in widest[:60])}."
    )


def _rows(
    lines: Lines, body: Iterator[str], skipped: int, separator: str, names: list[str]
) -> Iterator[tuple[list[str], list[int]]]:
    """Chunks: the fields of many rows of the right width, and the line on which each row begins."""
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True)
    width, maximum = len(names), max(1, _CHUNK_FIELDS // len(names))
    named = max(column for column, name in enumerate(names, 1) if name)  # a header may end in separators
    fields: list[str] = []  # flat: a list for each row would keep the garbage collector busy
    numbers: list[int] = []
    line, limit = skipped + 1, _CHUNK_CHARACTERS
    try:
        for row in reader:
            if row and (row[0].strip() or "".join(row).strip()) and not _is_header(row, names):
                if len(row) != width:
                    if len(row) < named or "".join(row[width:]).strip():
                        raise bad_rows(lines.path, {line: f"{len(row)} fields, where {named} are expected"})
                    row = (row + [""] * width)[:width]
                if reader.line_num + skipped > line and _swallowed_rows(row, separator, width):
                    raise bad_rows(lines.path, {line: "a quotation mark is never closed"})
                fields += row
                numbers.append(line)
            line = skipped + reader.line_num + 1
            if numbers and (len(numbers) == maximum or lines.characters > limit):
                yield fields, numbers
                fields, numbers, limit = [], [], lines.characters + _CHUNK_CHARACTERS
    except csv.Error as error:
        raise bad_rows(lines.path, {line: f"{error}; is a quotation mark never closed?"}) from None
    if numbers:
        yield fields, numbers


def _is_header(row: list[str], names: list[str]) -> bool:
    """Files that were joined with `cat` repeat it."""
    return row[-1].strip() == names[-1] and [field.strip("\ufeff ") for field in row] == names


def _swallowed_rows(row: list[str], separator: str, width: int) -> bool:
    """A quoted field may span lines. But if each of those looks like a row, a stray mark has joined them."""
    inner = [line for field in row for line in field.splitlines()[1:-1]]
    return len(inner) > 1 and all(line.count(separator) == width - 1 for line in inner)
