import gzip
import json
import sys

import pytest
import torch

import hpcai_kit as hk
from hpcai_kit.benchmark import squad

FILLER = "Ranks wait at the barrier. " * 100  # 600 tokens
PASSAGE = f"The café has seven nodes. {FILLER}Its network is a fat tree."
ROWS = [("How many nodes?", "seven"), ("Which network?", "a fat tree"), ("Who?", None)]
QAS = [
    {"id": f"q{i}", "question": q, "answers": [{"text": a, "answer_start": PASSAGE.index(a)}] if a else []}
    for i, (q, a) in enumerate(ROWS)
]
NESTED = {"version": "v2.0", "data": [{"title": "t", "paragraphs": [{"context": PASSAGE, "qas": QAS}]}]}
FLAT = [
    qa | {"context": PASSAGE, "answers": {k: [a[k] for a in qa["answers"]] for k in ("text", "answer_start")}}
    for qa in QAS
]


def saved(folder, data):
    (path := folder / "squad.json").write_bytes(
        data if isinstance(data, bytes) else json.dumps(data).encode()
    )
    return path


def test_each_window_points_at_its_answer_or_at_cls(tmp_path):
    words = "[PAD] [UNK] [CLS] [SEP] seven a fat tr ##ee how many nodes ?".split()  # noqa: SIM905
    (tmp_path / "vocab.txt").write_text("\ufeff" + "\r\n".join(words) + "\r\n")
    samples = list(squad.read_squad(saved(tmp_path, NESTED)))
    spans = [s["input_ids"][s["start_positions"] : s["end_positions"] + 1] for s in samples]
    answers = [" ".join(words[token] for token in span) for span in spans]
    assert answers == ["seven", *["[CLS]"] * 4, "a fat tr ##ee", *["[CLS]"] * 3]
    assert [words[token] for token in samples[0]["input_ids"][:6]] == ["[CLS]", *words[-4:], "[SEP]"]
    last = samples[2]
    used = last["attention_mask"].sum()
    assert used < len(last["input_ids"]) == 384 and not last["input_ids"][used:].any()
    assert last["token_type_ids"].tolist() == [0] * 6 + [1] * (used - 6) + [0] * (384 - used)


@pytest.mark.parametrize(
    "data",
    [
        FLAT,
        {"data": FLAT},
        ("\ufeff" + "\r\n\r\n".join(map(json.dumps, FLAT))).encode(),
        json.dumps(NESTED, ensure_ascii=False, indent=1).encode("utf-16"),
        gzip.compress(json.dumps(NESTED).encode(), mtime=0),
        json.dumps(NESTED).replace('"answer_start": 13', '"answer_start": "14"').encode(),
    ],
    ids=["list", "flat", "lines", "utf-16", "gzip", "off by one"],
)
def test_every_form_reads_alike(tmp_path, data):
    questions = squad.read_questions(saved(tmp_path, data))
    assert [(q.text, q.answer and q.passage[q.answer[0] : q.answer[1] + 1]) for q in questions] == ROWS


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "no questions"),
        (b"question,context\n", "not JSON"),
        (json.dumps(NESTED).encode()[:-9], "not JSON"),
        (b"[" * 10_000, "not JSON"),
        (b" " * (2**20 + 1), "larger than 1 MiB"),
        ([{"question": "?", "id": "q7"}], r"Question 1 \(q7\).*context"),
        ([{"question": "?", "context": "a"}], "answers"),
        ([{"question": "?", "context": "\ud83d", "answers": []}], "half of a character"),
        ([FLAT[0] | {"context": "Another passage."}], "'seven' is not at character 13"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, monkeypatch, data, why):
    monkeypatch.setattr(squad, "MAX_MIB", 1)
    with pytest.raises(hk.UsageError, match=why):
        hk.workload("bert", data=saved(tmp_path, data))


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(hk.UsageError, match=r"hpcai-kit\[bert\]"):
        hk.workload("bert")


@pytest.mark.slow
def test_it_is_bert_large_and_a_tiny_one_learns(tmp_path):
    with torch.device("meta"):
        large = hk.workload("bert", "large").model()
    assert sum(p.numel() for p in large.parameters()) == 334_094_338
    assert large.config.num_attention_heads == 16
    torch.manual_seed(0)
    for data in (None, saved(tmp_path, NESTED)):
        bert = hk.workload("bert", data=data, width=64, depth=1)
        model, losses = bert.model(), []
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3, fused=True)
        for step in range(15):
            losses.append(bert.loss(model, bert.batch(3, start=3 * step)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert losses[-1] < 0.7 * losses[0]
