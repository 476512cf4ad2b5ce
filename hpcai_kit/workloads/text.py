"""Text as bytes, cut into samples: Python's own standard library, or a file."""

import io
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpcai_kit.base.errors import UsageError
from hpcai_kit.base.text_files import open_text, read_start

IN_MEMORY_BYTES = 2**24  # a longer file is read sample by sample, as it is stored


class Passages(Dataset[tuple[Tensor, Tensor]]):
    """A sample is `(tokens, targets)`: `context` bytes, and the byte that follows each."""

    def __init__(self, text: bytes | Path, context: int, starts: range) -> None:
        self.text, self.context, self.starts = text, context, starts

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start, count = self.starts[index], self.context + 1
        if isinstance(self.text, Path):
            passage = np.fromfile(self.text, np.uint8, count, offset=start)
        else:
            passage = np.frombuffer(self.text, np.uint8, count, offset=start)
        tokens = torch.from_numpy(passage.astype(np.int64))
        return tokens[:-1], tokens[1:]


@cache
def standard_library() -> bytes:
    """The first 2 MiB of its top-level modules. The text differs a little between versions of Python."""
    text = bytearray()
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        text += module.read_bytes()
        if len(text) >= 2**21:
            break
    return bytes(text[: 2**21])


def _text_of(path: Path) -> bytes | Path:
    """A small file's text as UTF-8 with plain line ends; for a large file, the path to read it from."""
    text, zipped = read_start(path, IN_MEMORY_BYTES + 1)
    stream = open_text(io.BufferedReader(io.BytesIO(text)), "surrogateescape")
    wide = stream.encoding != "utf-8"
    if not wide and b"\0" in text[:4096]:
        raise UsageError(f"{path} holds zero bytes, so it is not text, or is UTF-16. Save it as UTF-8.")
    if len(text) > IN_MEMORY_BYTES:
        if zipped or wide:
            raise UsageError(
                f"{path} holds over {IN_MEMORY_BYTES >> 20} MiB of text, so it is read in place. "
                + ("Unzip it first." if zipped else "Save it as UTF-8 first.")
            )
        return path.resolve()
    stream.reconfigure(errors="replace" if wide else "surrogateescape")  # other bytes are tokens like any
    return stream.read().encode(errors="surrogateescape")


def passages(path: Path | None, context: int) -> tuple[Passages, Passages]:
    """Samples to train on, and the last twentieth (at most 256 samples) to hold out."""
    text = standard_library() if path is None else _text_of(path)
    length = text.stat().st_size if isinstance(text, Path) else len(text)
    starts = range(0, length - context, context)
    if len(starts) < 2:
        raise UsageError(
            f"{path or 'The standard library'} holds {length:,} bytes of text, "
            f"and this size of model needs at least {2 * context + 1:,}."
        )
    split = len(starts) - min(256, max(1, len(starts) // 20))
    return Passages(text, context, starts[:split]), Passages(text, context, starts[split:])
