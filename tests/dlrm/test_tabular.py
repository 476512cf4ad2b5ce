"""DLRM's data: what is read from each form of file, what is refused, and what is kept."""

import bz2
import gzip
import io
import json
import pickle
import unicodedata
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from hpcai_kit.base.errors import UsageError
from hpcai_kit.dlrm.data import cache, collate, convert, delimited, flights, generated, open_table

HEADER = "user,price,town,clicked"
TOWNS = ["Leeds", "Besançon", "York"]
ROWS = [f"{100 + i % 7},{i}.5,{TOWNS[i % 3]},{i % 2}" for i in range(30)]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCAI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(delimited, "_CHUNK_FIELDS", 80)  # so that even these files come in several chunks

    def of(content, label="clicked", **choices):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_table(path, label, **choices)

    return of


def whole(table):
    return [torch.cat(pair) for pair in zip(table.train.tensors(), table.held_out.tensors(), strict=True)]


def with_row(line, text):
    lines = CLEAN.splitlines()
    lines[line - 1] = text
    return "\n".join(lines)


def zipped(text):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("clicks.csv", text)
    return data.getvalue()


def test_a_csv_gives_these_values(read):
    table = read(CLEAN)
    dense, categories, labels = whole(table)
    assert (len(table.train), len(table.held_out), table.generated) == (24, 6, False)
    assert (table.train.dense_names, table.train.category_names) == (["user", "price"], ["user", "town"])
    assert table.train.cardinalities == [7, 3]
    assert categories.tolist() == [[i % 7, i % 3] for i in range(30)]
    assert labels.tolist() == [i % 2 for i in range(30)]
    logs = np.log1p(np.arange(30) + 0.5)
    assert dense[:, 1].numpy() == pytest.approx((logs - logs[:24].mean()) / logs[:24].std(), abs=1e-5)


FORMS = {
    "BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "bars and spaces": CLEAN.replace(",", " | "),
    "quoted": "\n".join(", ".join(f'"{f}"' for f in line.split(",")) for line in CLEAN.splitlines()),
    "a title and blank rows": "Who clicked, clicked\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "capitals": CLEAN.replace(HEADER, HEADER.upper()),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "an index": "\n".join([f",{HEADER}", *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "joined files": "\n".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "words": CLEAN.replace(",1\n", ",Yes\n").replace(",0\n", ",FALSE\n"),
    "minus one": CLEAN.replace(",0\n", ",-1\n"),
    "floats for ids": CLEAN.replace("\n103,", "\n103.0,", 2),
    "line breaks in fields": CLEAN.replace("York", '"New\nYork"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode(), 5),
    "zip": zipped(CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    torch.testing.assert_close(whole(read(FORMS[form])), whole(read(CLEAN)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_row(26, "100,1.5,York"), "line 26: 3 fields, where 4 are expected"),
        (with_row(26, "100,1.5,York,1,9"), "line 26: 5 fields"),
        (with_row(4, "100,cheap,York,1"), "line 4: price is 'cheap', not a number"),
        (with_row(28, "100,inf,York,1"), "line 28: price is 'inf'"),
        (with_row(28, "100,1.5,York,2"), "line 28: clicked is '2', not 0 or 1"),
        ("Title\n\n" + with_row(28, "x,1.5,York,1").replace("Leeds", '"Le\neds"', 1), "line 31: user is 'x'"),
        (with_row(9, '100,1.5,"York,1'), "line 9: "),
        (with_row(9, '100,1.5,"York,1').replace("20.5,York", '20.5,York"'), "line 9: a quotation mark"),
        (CLEAN.replace(",1\n", ",5\n"), "line 3: .* next bad lines: 5, 7, 9, 11, 13.$"),
        (with_row(9, "x" * 200_000), "line 9: over 131,072 characters"),
        (CLEAN.replace(",", ";").replace(".5", ",500").replace(";0,", ";1,"), "is that a decimal comma"),
        (CLEAN.replace("clicked", "bought"), "no column 'clicked'.*user, price, town, bought"),
        (CLEAN.replace("town", "price"), "several columns named 'price'"),
        (CLEAN.replace(",1\n", ",0\n"), "every label is no"),
        (CLEAN.replace(",1\n", ",0\n", 14), "too few of one kind"),
        (HEADER, "has 0 labelled rows"),
        ("", "no columns"),
        ("," * 600, "601 columns"),
        (b"\x89HDF\0\0", "is not text"),
        (gzip.compress(CLEAN.encode())[:-20], "cannot be read"),
    ],
    ids=lambda value: value if len(value) < 45 and isinstance(value, str) else "",
)
def test_what_is_wrong_is_named_and_nothing_is_cached(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)
    assert not [path for path in cache.root().iterdir() if path.is_dir()]


def test_choosing_the_label_and_the_columns(read):
    assert whole(read(CLEAN, "user>=104"))[2].tolist() == [i % 7 >= 4 for i in range(30)]
    assert whole(read(CLEAN, "Town = york"))[2].tolist() == [i % 3 == 2 for i in range(30)]
    rows = read(CLEAN, categories="user, price", ignore=["town"]).train
    assert (rows.dense_names, rows.cardinalities) == (["none"], [7, 30])
    assert read(CLEAN, ignore="user,town").train.category_names == ["price"]  # sorted into ranges
    with pytest.raises(UsageError, match="no column 'city'"):
        read(CLEAN, ignore="city")
    with pytest.raises(UsageError, match="must compare with a number"):
        read(CLEAN, "price>cheap")
    with pytest.raises(UsageError, match="give one as the data"):
        open_table(None, "late")


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_an_accent_is_one_letter_however_it_is_stored(read, typed):
    text = CLEAN.replace("town", "cité")
    mixed = unicodedata.normalize("NFD", text[:300]) + text[300:]
    assert mixed.count("Besançon") not in (0, 10)
    assert read(mixed).train.cardinalities == [7, 3]
    labels = whole(read(mixed, unicodedata.normalize(typed, "cité=Besançon")))[2]
    assert labels.tolist() == [i % 3 == 1 for i in range(30)]


def test_values_that_differ_by_case_alone_stay_apart_and_are_named(read):
    table = read(CLEAN.replace("Leeds", "LEEDS", 1))
    assert table.train.cardinalities == [7, 4]
    assert "In town, letter case counts: 'LEEDS' and 'Leeds' are two values." in table.notes
    assert not [note for note in read(CLEAN).notes if "letter case" in note]


@pytest.mark.parametrize("spelling", ["1,2{}.5", "1.2{},5", "1 2{},5"])
def test_grouped_digits(read, spelling):
    def prices(form):
        return whole(read("price;clicked\n" + "".join(f"{form.format(10 + i)};{i % 2}\n" for i in range(30))))

    torch.testing.assert_close(prices(spelling), prices("12{}.5"))


def test_missing_values_and_a_sorted_file(read, capsys):
    table = read(with_row(3, "101,NA,,1") + "\n100,2.5,York,\n")
    assert whole(table)[0][1, 1] == 0 and table.train.cardinalities == [7, 4]
    told = capsys.readouterr().err
    assert "label is empty: 1." in told and "Numbers: user, price. Categories: user, town." in told

    table = read("\n".join([HEADER, *sorted(ROWS, key=lambda row: row[-1])]), categories="price")
    assert table.held_out.tensors()[1][:, 1].tolist() == [4, 9, 14, 19, 24, 29]
    assert table.train.tensors()[1][:, 1].tolist() == [i for i in range(30) if i % 5 != 4]


def test_criteo_in_its_forms(read, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_FIELDS", 2400)
    generated.write_criteo(tmp_path / "day_0", 100)
    rows = [line.split("\t") for line in (tmp_path / "day_0").read_text().splitlines()]
    made = open_table("generated:100")
    torch.testing.assert_close(whole(open_table(tmp_path / "day_0")), whole(made))
    assert made.generated and made.name == "generated data"

    rows[0][-3:], rows[1][1], rows[2][14], rows[3][14] = [""] * 3, "-3", "00000100", "000001e2"
    text = "".join("\t".join(row) + "\n" for row in rows)
    dense, categories, _ = expected = whole(read(text, None))
    assert dense.shape == (100, 13) and dense.isfinite().all() and dense[1, 0] == dense[:, 0].min()
    assert categories[2, 0] != categories[3, 0]  # hashes, though they look like one number
    names = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    with_header = ",".join(names) + "\n" + text.replace("\t", ",")
    torch.testing.assert_close(whole(read(gzip.compress(with_header.encode()), None)), expected)
    with pytest.raises(UsageError, match="no label before them"):
        read("".join("\t".join(row[1:]) + "\n" for row in rows), None)
    with pytest.raises(UsageError, match="line 100: 38 fields, where 40"):
        read(text[:-20], None)


def test_generated_data_is_skewed_and_its_size_is_checked():
    (chunk,) = generated.chunks(5000)
    counts = np.sort(np.unique(chunk.categories["C26"], return_counts=True)[1])[::-1]
    assert len(counts) > 2000 and counts[:20].sum() > 0.15 * 5000
    for wrong in ("generated:", "generated:many", "generated:5", "generated:1e99", "generated:100.5"):
        with pytest.raises(UsageError, match="generated:3000000"):
            open_table(wrong)


@given(st.lists(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 9), max_size=12), max_size=5))
def test_a_vocabulary_counts_in_order_until_it_is_full(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "MAX_VALUES", 8)
        vocabulary, first = convert.Vocabulary(), {}
        for keys in chunks:
            places = [first.setdefault(key, len(first)) for key in keys]
            expected = [place if place < 8 else key % 8 for key, place in zip(keys, places, strict=True)]
            assert vocabulary.rows_of(np.array(keys, np.uint64)).tolist() == expected
        assert (len(vocabulary.keys), vocabulary.overflowed) == (min(8, len(first)), len(first) > 8)


def test_a_table_is_converted_once_and_again_when_it_must_be(read, tmp_path, monkeypatch):
    conversions = []
    monkeypatch.setattr(cache, "convert", lambda *args: conversions.append(convert.convert(*args)))
    path = tmp_path / "clicks.csv"
    path.write_text(CLEAN)
    with ThreadPoolExecutor(3) as pool:
        folder = list(pool.map(lambda _: open_table(path, "clicked"), range(3)))[0].train.folder
    assert len(conversions) == 1

    about = json.loads((folder / "table.json").read_text())
    for name, damage in [("rows.bin", "short"), ("table.json", json.dumps(about | {"format": 2}))]:
        (folder / name).write_text(damage)
        assert len(open_table(path, "clicked").train.tensors()[2]) == 24
    assert len(conversions) == 3
    assert read(CLEAN).train.about.fingerprint == about["fingerprint"]  # another copy of the file
    path.write_text(CLEAN + "100,1.5,Hull,1\n")
    changed = open_table(path, "clicked").train
    assert changed.cardinalities == [7, 4] and changed.about.fingerprint != about["fingerprint"]

    monkeypatch.setenv("HPCAI_CACHE", str(path))
    with pytest.raises(UsageError, match="Set HPCAI_CACHE"):
        open_table(path, "clicked")


def test_a_long_conversion_shows_progress(read, monkeypatch, capsys):
    monkeypatch.setattr(cache, "QUIET_SECONDS", 0)
    monkeypatch.setattr(generated, "_CHUNK_ROWS", 50)
    open_table("generated:200")
    first, *_, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Converting generated data: 25%, 50 rows") and "200 rows in" in last


def test_rows_travel_as_a_path_and_share_out(read):
    rows = open_table("generated:1,001").train
    everything = rows.tensors()
    assert len(pickle.dumps(rows)) < 3000
    shares = [pickle.loads(pickle.dumps(rows.share(rank, 4))).tensors() for rank in range(4)]
    assert [len(share[2]) for share in shares] == [200, 200, 200, 201]
    torch.testing.assert_close([torch.cat(parts) for parts in zip(*shares, strict=True)], everything)
    first = [part[:3] for part in everything]
    for batch in (rows[:3], rows[torch.arange(3)], collate([rows[i] for i in range(3)])):
        torch.testing.assert_close(batch, first)
    torch.testing.assert_close(next(iter(DataLoader(rows, 3))), first)  # as a learner would write it
    torch.testing.assert_close(next(iter(DataLoader(rows, 3, collate_fn=collate))), first)
    with pytest.raises(IndexError):
        rows.share(0, 4)[200]


def test_the_flights():
    table = open_table()
    assert (len(table.train), len(table.held_out), table.generated) == (261_877, 65_469, False)
    assert whole(table)[2].mean() == pytest.approx(0.237, abs=0.001)
    temperature = table.train.dense_names.index("temp")
    earlier, later = (rows.tensors()[0][:, temperature] for rows in (table.train, table.held_out))
    assert earlier.mean() == pytest.approx(0, abs=1e-3) and later.mean() < -0.5  # from late October on


def test_the_shuffled_flights_have_the_tables_that_the_first_releases_checkpoints_have():
    rows = open_table("flights:shuffled").train
    assert (len(rows), len(rows.dense_names), sum(rows.cardinalities)) == (261_877, 10, 74_121)


def test_points_that_may_mark_thousands_are_read_so_or_refused(read):
    def table(visits):
        return "town;price;visits;clicked\n" + "".join(
            f"t;{i},5;{visits[i // 2 % 3]};{i % 2}\n" for i in range(30)
        )

    plain, grouped = read(table(["900", "1200", "2500000"])), read(table(["900", "1.200", "2.500.000"]))
    torch.testing.assert_close(whole(grouped)[0], whole(plain)[0])
    with pytest.raises(UsageError, match="'visits' holds 1.200: does the point mark thousands"):
        read(table(["900", "1.200", "25.000"]))


def test_nothing_known_only_after_departure_is_a_feature():
    folder = flights.package_folder()
    table, weather = pd.read_csv(folder / "flights.csv.zip", nrows=1), pd.read_csv(folder / "weather.csv")
    afterwards = ["arr_time", "arr_delay", "air_time"]
    weather = weather[weather["time_hour"] < table["time_hour"][0]]  # only reports from before its hour
    chunk = flights.features(table.drop(columns=afterwards), weather, np.array([False]))
    assert chunk.numbers["temp"][0] == weather[weather["origin"] == "EWR"]["temp"].iloc[-1]
    assert chunk.numbers["sched_dep_time"][0] == 5.25
