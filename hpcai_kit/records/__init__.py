"""The run folder and its format. No torch here: a run can be read on any machine."""

from hpcai_kit.base.files import Event, pause_after, to_json
from hpcai_kit.records.folder import Outcome, RunInfo, RunRecord
from hpcai_kit.records.journal import emit, emit_all, run_folder

__all__ = [
    "Event",
    "Outcome",
    "RunInfo",
    "RunRecord",
    "emit",
    "emit_all",
    "pause_after",
    "run_folder",
    "to_json",
]
