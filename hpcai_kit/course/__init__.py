"""The course's machinery: checks, progress and sliders. See docs/contributing.md."""

from hpcai_kit.course.checking import check
from hpcai_kit.course.progress_file import progress
from hpcai_kit.course.widgets import sliders

__all__ = ["check", "progress", "sliders"]
