import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcai_kit as hk
from hpcai_kit.base.files import append_event
from hpcai_kit.records import Outcome, RunInfo, RunRecord


@pytest.fixture
def record(tmp_path):
    return RunRecord.create(tmp_path, RunInfo("../a name", ranks=1))


@given(texts=st.lists(st.text(max_size=8), min_size=1, max_size=5), share=st.floats(0, 1))
def test_a_record_cut_off_anywhere_keeps_all_that_came_before(tmp_path_factory, texts, share):
    record = RunRecord.create(tmp_path_factory.getbasetemp() / "cut", RunInfo("cut", ranks=1))
    file = record.rank_file(0, "jsonl")
    for text in texts:
        append_event(file, {"kind": "phase", "text": text})
    whole = file.read_bytes()
    kept = whole[: int(share * len(whole))]
    file.write_bytes(kept)
    assert [event["text"] for event in record.events(0)] == texts[: kept.count(b"\n")]
    file.write_bytes(whole)  # or the writer was only slow
    assert [event["text"] for event in record.events(0)] == texts


def test_a_name_cannot_lead_out_of_the_folder(record, tmp_path):
    assert record.folder.parent == tmp_path and record.info.name == "../a name"


def test_a_loss_that_is_not_a_number_is_still_standard_json(record):
    append_event(record.rank_file(0, "jsonl"), {"kind": "step", "loss": [float("nan"), 1.0]})
    assert json.loads(record.rank_file(0, "jsonl").read_text())["loss"] == [None, 1.0]


def test_the_first_word_on_the_outcome_stands(record):
    record.end(Outcome("failed", "signal", 0))
    record.end(Outcome("cancelled"))
    assert RunRecord(record.folder).outcome.cause == "signal"


@pytest.mark.parametrize(
    ("text", "words"), [('{"format": 99}', "Upgrade"), ('{"form', "damaged"), ('{"format": 1}', "damaged")]
)
def test_a_folder_that_cannot_be_read_says_why_and_does_not_break_the_list(record, text, words, monkeypatch):
    (record.folder / "run.json").write_text(text)
    monkeypatch.setenv("HPCAI_RUNS", str(record.folder.parent))
    with pytest.raises(hk.KitError, match=words):
        hk.open_run(record.id)
    assert hk.runs() == []
