"""A request to run a script or a module on each rank, as torchrun does."""

import os
import shlex
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError
from hpcai_kit.launcher.sites import Site

_LABEL_WIDTH = 34  # what a plot shows


@dataclass(frozen=True)
class Script:
    target: str  # a path, or a module's name
    is_module: bool
    arguments: tuple[str, ...]
    measure: bool
    label: str  # of its summary

    @property
    def name(self) -> str:
        """Without the arguments: a scheduler shows a job's name to every user."""
        return self.target if self.is_module else Path(self.target).name


def script_from(command: tuple[Any, ...], site: Site, measure: bool, label: str | None) -> Script:
    """`command` is what would follow `python`: a path or "-m" and a module, then its arguments."""
    for word in command:
        if isinstance(word, bool) or not isinstance(word, str | os.PathLike | Real):
            raise UsageError(f"A script's arguments are strings, paths or numbers, not {word!r:.60}.")
    words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command]
    is_module = words[0] == "-m"
    target, *arguments = words[is_module:] or [""]
    if is_module:
        _require_module(target, site)
    else:
        target = os.path.expanduser(target)
        _require_file(target)
    return Script(target, is_module, tuple(arguments), measure, label or _label(Path(target).name, arguments))


def _label(name: str, arguments: list[str]) -> str:
    """Two runs of a script usually differ in their last arguments, so those are the ones to keep."""
    rest, room = shlex.join(arguments), max(16, _LABEL_WIDTH - len(name) - 2)
    return f"{name} {rest if len(rest) <= room else '…' + rest[-room:]}".strip()


def _require_file(path: str) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name the script in it.")
    if not os.path.isfile(path):
        hint = " Give each of its arguments separately." if " -" in path else ""
        raise UsageError(f"There is no script {os.path.abspath(path)}.{hint}")


def _require_module(name: str, site: Site) -> None:
    if not all(part.isidentifier() for part in name.replace("-", "_").split(".")):
        raise UsageError(f"-m must be followed by the name of a module, not {name!r}.")
    package = name.partition(".")[0]
    own_environment = site.container or site.setup or site.env  # then only the ranks can tell
    if not (own_environment or PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)):
        raise UsageError(f"There is no module {package}, in {os.getcwd()} or among the installed ones.")
