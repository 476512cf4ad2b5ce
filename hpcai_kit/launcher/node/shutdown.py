"""Ending a rank as Python ends a program. A rank leaves with `os._exit`, which skips all this."""

import atexit
import ctypes
import gc
import io
import logging
import multiprocessing.util
import sys
import threading
import weakref
import zipfile
from contextlib import suppress
from typing import Any

_LIBC = ctypes.CDLL(None)
_FILES = (io.IOBase, zipfile.ZipFile)


def forget_the_servers_handlers() -> None:
    """Keep only the standard library's own, which it registers once and which look after this process."""
    atexit._clear()
    finalizers: Any = weakref.finalize
    for finalizer in list(finalizers._registry):
        finalizer.atexit = False
    finalizers._registered_with_atexit = False
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def join_threads() -> None:
    """Wait for all threads that are not daemons. Asynchronous saves run on such threads."""
    threading._shutdown()  # type: ignore[attr-defined]


def finish_writing() -> None:
    """Run the `atexit` handlers, and close the files that were left open. A full disk raises OSError."""
    atexit._run_exitfuncs()
    with suppress(ValueError):  # the function has closed them
        sys.stdout.flush()
        sys.stderr.flush()
    # The server froze its own objects, so these are only the rank's.
    files: list[Any] = [o for o in gc.get_objects() if issubclass(type(o), _FILES)]
    for file in sorted(files, key=_depth):
        with suppress(ValueError, AttributeError):  # closed already, with the file that wraps it
            if isinstance(file, zipfile.ZipFile) or (file.writable() and file.fileno() > 2):
                file.close()
    _LIBC.fflush(None)


def _depth(file: Any) -> int:
    """Text wraps an archive, which wraps a buffer, which wraps the raw file. Each writes as it closes."""
    kinds = (io.TextIOBase, io.BufferedWriter | io.BufferedRandom, io.RawIOBase)
    return next((depth for kind, depth in zip(kinds, (0, 2, 3), strict=True) if isinstance(file, kind)), 1)
