"""Make exercises/ from solutions/, by blanking what stands between nbgrader's solution markers."""

import re
from pathlib import Path

from nbformat import NotebookNode

from hpcai_kit.base.errors import UsageError
from hpcai_kit.course.tasks import BLANK
from tools import notebook_files
from tools.command import for_each_lesson

_MARKER = re.compile(r"#+ *(BEGIN SOLUTION|END SOLUTION|STARTER)\s*$", re.MULTILINE | re.IGNORECASE)
_BLOCK = re.compile(
    r"^(?P<indent> *)### BEGIN SOLUTION\n"
    r"(?P<answer>.*?)"
    r"(?:^ *### STARTER\n(?P<starter>.*?))?"
    r"^ *### END SOLUTION$",
    re.MULTILINE | re.DOTALL,
)


def _replacement(block: re.Match[str]) -> str:
    if _MARKER.search(block["answer"] + (block["starter"] or "")):
        raise UsageError(f"A '### BEGIN SOLUTION' has no '### END SOLUTION':\n{block[0]}")
    if block["starter"]:  # commented-out code that the learner is to fix
        return re.sub(r"^( *)# ?", r"\1", block["starter"], flags=re.MULTILINE).rstrip()
    return f'{block["indent"]}raise NotImplementedError("{BLANK}")'


def blank(source: str) -> str:
    """One cell's code as the learner gets it."""
    blanked = _BLOCK.sub(_replacement, source)
    if stray := _MARKER.search(blanked):
        raise UsageError(f"{stray[0].strip()!r} is misspelt or lacks its partner, in this cell:\n{source}")
    return blanked


def exercise_from(solution: Path) -> NotebookNode:
    notebook = notebook_files.read(solution)
    notebook.cells = [cell for cell in notebook.cells if "solution-only" not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(source=blank(cell.source), outputs=[], execution_count=None)
    return notebook


def worked_on(exercise: Path) -> bool:
    """Whether someone has run a cell of it, so that it may hold their answers."""
    cells = notebook_files.read(exercise).cells if exercise.exists() else []
    return any(cell.get("execution_count") for cell in cells)


def make_exercise(solution: Path) -> Path:
    exercise = solution.parents[1] / "exercises" / solution.name
    if worked_on(exercise):
        raise UsageError(f"exercises/{exercise.name} may hold your answers. Move it away, and try again.")
    exercise.parent.mkdir(exist_ok=True)
    notebook_files.write(exercise_from(solution), exercise)
    return exercise


if __name__ == "__main__":
    for_each_lesson(make_exercise, "solutions", ".ipynb", __doc__)
