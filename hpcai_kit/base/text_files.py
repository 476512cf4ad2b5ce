"""Bytes to text, for every file that a user's editor, shell or spreadsheet may have saved."""

import codecs
import gzip
import zlib
from pathlib import Path

from hpcai_kit.base.errors import UsageError

UTF8 = "utf-8-sig"  # with or without a byte-order mark
_GZIP = b"\x1f\x8b"
_WIDE = {  # UTF-32 first: its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",  # PowerShell's `>`, and Excel's "Unicode text"
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(start: bytes) -> str:
    """By a file's first four bytes."""
    return next((name for mark, name in _WIDE.items() if start.startswith(mark)), UTF8)


def read_start(path: Path, size: int) -> tuple[bytes, bool]:
    """Up to `size` bytes of what a file holds, and whether it had to be unzipped."""
    try:
        with path.open("rb") as file:  # once only: it may be a pipe
            zipped = file.peek(2).startswith(_GZIP)
            return (gzip.GzipFile(fileobj=file) if zipped else file).read(size), zipped
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: Path, most_mib: int = 1) -> str:
    """A whole file, with plain line ends and spaces."""
    data, _ = read_start(path, most_mib * 2**20 + 1)
    if len(data) > most_mib * 2**20:
        raise UsageError(f"{path} is larger than {most_mib} MiB, the limit.")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
