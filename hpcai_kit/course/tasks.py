"""What a lesson's checks are made of, and where they are found."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from hpcai_kit.base.errors import UsageError

BLANK = "your code here"  # the message of the NotImplementedError that stands in for an answer


class Mistake(Exception):
    """Raised by a judge. Its message tells the learner what their code did, and what that suggests."""


@dataclass(frozen=True)
class Task:
    title: str
    judge: Callable[..., str]  # takes the learner's answer; says what it saw work, or raises Mistake


def lessons() -> list[str]:
    """The lessons that have checks, such as "03_collectives"."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("checks"))]))
    return sorted(name.removeprefix("lesson_") for name in names if name.startswith("lesson_"))


def tasks_of(lesson: str) -> dict[str, Task]:
    """A lesson's tasks in order, by their full names, such as "03.ring"."""
    module = import_module(f"hpcai_kit.course.checks.lesson_{lesson}")
    return {f"{lesson[:2]}.{name}": task for name, task in module.TASKS.items()}


def find_task(name: Any) -> Task:
    if not isinstance(name, str):
        raise UsageError('hk.check takes the name of a task first, as in hk.check("03.ring", my_function).')
    for lesson in lessons():
        if name.partition(".")[0] == lesson[:2]:
            tasks = tasks_of(lesson)
            if name not in tasks:
                raise UsageError(f"There is no task {name!r}. That lesson has: {', '.join(tasks)}.")
            return tasks[name]
    raise UsageError(f"There is no task {name!r}. hk.progress() lists them all.")
