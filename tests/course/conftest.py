import functools
from pathlib import Path

import pytest

import hpcai_kit as hk
from hpcai_kit.course.workspace import select
from tools import notebook_files
from tools.exercises import exercise_from

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def progress_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCAI_PROGRESS", str(tmp_path / "progress.json"))
    return tmp_path / "progress.json"


@functools.cache
def _answers(number, solved):
    """What a lesson's solution, or its blank exercise, hands to hk.check: {task: answers}."""
    (path,) = select(ROOT / "solutions", ".ipynb", [number])
    notebook = notebook_files.read(path) if solved else exercise_from(path)
    handed, names = {}, {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(hk), "check", lambda task, *answers: handed.update({task: answers}))
        for cell in notebook.cells:
            if cell.cell_type == "code" and "try-it" not in cell.metadata.get("tags", []):
                exec(cell.source, names)
    return handed


@pytest.fixture
def examine():
    """Hold one task's check to the course's standard. An answer of several parts is a tuple.

    right: answers written differently from the solution.  wrong: {answer: words that name its mistake}.
    """

    def verdict_on(task, answer):
        return hk.check(task, *(answer if isinstance(answer, tuple) else (answer,)))

    def examine(task, *, right, wrong):
        assert len(right) >= 1 and len(set(wrong.values())) >= 2
        for answer in [_answers(task[:2], solved=True)[task], *right]:
            verdict = verdict_on(task, answer)
            assert verdict, f"{answer} should pass:\n{verdict}"
        assert not verdict_on(task, _answers(task[:2], solved=False)[task]), "the blank passes"
        for answer, words in wrong.items():
            verdict = verdict_on(task, answer)
            assert verdict.state == "wrong" and words in verdict.message, f"{answer}: {words!r}?\n{verdict}"

    return examine
