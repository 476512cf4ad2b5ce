"""Whatever ends a run, what it had learned is kept, and a resumed run is the same run."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import hpcai_kit as hk
from hpcai_kit.cli import app
from hpcai_kit.training.checkpoints import state
from hpcai_kit.training.checkpoints.checkpoint_folder import finished
from tests.training.test_checkpoints import small, steps_in, train


def spoilt_in(step, spoil):
    calls = []

    def loss(model, batch):
        calls.extend([1] * torch.is_grad_enabled())
        value = small().loss(model, batch)
        return spoil(value) if len(calls) == step and torch.distributed.get_rank() == 1 else value

    return replace(small(), loss=loss)


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("strategy", "step", "spoil", "words"),
    [
        ("ddp", 5, lambda loss: loss * torch.nan, "The loss is nan at step 5"),
        ("fsdp", 6, lambda loss: loss + (0 * loss).sqrt(), "weights are NaN or infinite after step 6"),
    ],
    ids=["loss", "gradient"],
)
def test_nan_ends_the_run_and_the_last_good_checkpoint_stays(tmp_path, device, strategy, step, spoil, words):
    options = {"checkpoints": tmp_path, "checkpoint_every": 2, "keep": 1, "device": device}
    with pytest.raises(hk.RunFailed, match=f"(?s){words}.*checkpoint of step 4 is saved") as failure:
        train(spoilt_in(step, spoil), hk.Recipe(strategy), **options)
    assert failure.value.cause == "not_finite" and steps_in(tmp_path) == [4]
    assert train(small(), **options).summary.loss == pytest.approx(train(small()).summary.loss, rel=1e-3)


def test_nan_does_not_replace_a_file_of_weights(tmp_path):
    (file := tmp_path / "model.pt").write_text("earlier")
    with pytest.raises(hk.RunFailed, match="at step 12"):
        train(spoilt_in(12, lambda loss: loss * torch.inf), save=file)
    assert file.read_text() == "earlier"


@pytest.mark.slow
def test_a_time_limit_saves_without_being_asked_and_the_report_says_how_to_go_on(tmp_path):
    with pytest.raises(hk.RunFailed, match="time limit") as failure:
        train(small(), steps=10**6, time="8s", save=tmp_path / "model.pt")
    (done,) = steps_in(folder := failure.value.run.folder / "checkpoints")
    assert f"step {done} is saved" in str(failure.value) and f'checkpoints="{folder}"' in str(failure.value)
    assert len(train(small(), steps=done + 2, checkpoints=folder).record.events(0, "step")) == 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(small(), steps=4, checkpoints=folder)
    return folder


@pytest.mark.parametrize(
    "change",
    [lambda x, y: (x.flip(0), y.flip(0)), lambda x, y: (x, -y), lambda x, y: (x + (x == x[9, 3]) / 100, y)],
    ids=["order", "targets", "one value"],
)
def test_other_data_of_the_same_length_is_refused(saved, change):
    with pytest.raises(hk.UsageError, match="trained on other data"):
        train(replace(small(), data=TensorDataset(*change(*small().data.tensors))), checkpoints=saved)
    assert steps_in(saved) == [4]


def test_load_is_never_ignored(saved, tmp_path):
    weights, options = hk.export(saved, tmp_path / "model.pt"), {"checkpoints": tmp_path / "tuned"}
    with pytest.raises(hk.UsageError, match="did not start from the weights that `load` names"):
        train(small(), checkpoints=saved, load=weights)
    for steps in (2, 3):  # the same call again goes on
        train(small(), steps=steps, load=weights, **options)
    assert steps_in(options["checkpoints"]) == [2, 3]


def test_a_file_named_safetensors_is_one(saved, tmp_path):
    from safetensors.torch import load_file

    file = hk.export(saved, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(file), state.read_weights(saved))
    assert train(small(), steps=1, load=file).summary.loss == train(small(), steps=1, load=saved).summary.loss


def test_another_users_checkpoint_is_not_unpickled(tmp_path, missing, monkeypatch):
    if os.geteuid():
        missing("giving a file away needs root")
    train(small(), ranks=1, steps=1, checkpoints=(folder := tmp_path / "theirs"))
    os.chown(finished(folder)[0] / ".metadata", 54321, 54321)
    for use in (
        lambda: train(small(), checkpoints=folder),
        lambda: train(small(), load=folder),
        lambda: hk.export(folder, tmp_path / "model.pt"),
        lambda: hk.predict(small(), folder, small().data, ranks=1, quiet=True),
    ):
        with pytest.raises(hk.UsageError, match="belongs to another user"):
            use()
    monkeypatch.setenv("HPCAI_TRUST_CHECKPOINTS", "1")
    assert hk.export(folder, tmp_path / "model.pt").exists()


@pytest.mark.slow
def test_a_full_checkpoint_disk_is_reported_as_that(tmp_path, missing):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        missing("a small file system needs root")
    code = f"""
import os, pathlib, hpcai_kit as hk
from tests.training.test_checkpoints import small, steps_in, train
os.system("mount -t tmpfs -o size=5m tmpfs {tmp_path}")
try:
    train(small(width=512), checkpoints="{tmp_path}", checkpoint_every=2)
except hk.RunFailed as failure:
    print(failure.cause, steps_in(pathlib.Path("{tmp_path}")), failure)
"""
    command = ["unshare", "--mount", sys.executable, "-c", code]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert printed.startswith("disk_full [2]") and f"holds {tmp_path} is full" in printed


def test_cleaning_needs_a_unit_and_deletes_checkpoints_only_by_name(tmp_path, monkeypatch):
    def clean(*words):
        return CliRunner().invoke(app, ["runs", "clean", "--yes", *words], catch_exceptions=False)

    monkeypatch.setenv("HPCAI_RUNS", str(tmp_path))
    plain, precious = train(small(), ranks=1), train(small(), ranks=1, requeue=1)
    with pytest.raises(hk.UsageError, match="needs a unit"):
        clean("--older-than", "7")
    assert "Deleted 0" in clean("--older-than", "7d").stdout
    assert f"Keeping {precious.id}" in clean().stdout
    assert not plain.folder.exists() and steps_in(precious.folder / "checkpoints") == [12]
    clean(precious.id)
    assert not precious.folder.exists()
