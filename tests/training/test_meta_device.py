"""Under FSDP only rank 0 builds the whole model, and a model on the meta device is loaded shard by shard."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hpcai_kit as hk


class Wide(nn.Module):
    """With large tied weights, and a buffer that is drawn after them."""

    def __init__(self, quirk=None):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(301, 301), nn.Tanh()) for _ in range(3)))
        self.layers[2][0].weight = self.layers[0][0].weight
        self.register_buffer("shift", torch.randn(301), persistent=quirk != "unsaved buffer")
        self.order = torch.randperm(301).tolist() if quirk == "random list" else list(range(301))
        self.noise = [torch.randn(301) if quirk == "list of tensors" else 0]
        self.gain = self.layers[1][0].weight.std().item() if quirk == "reads its weights" else 1
        print("allocated" if self.layers[1][0].weight.device.type == "cpu" else "outline")

    def forward(self, x):
        return self.layers(x[:, self.order] + self.shift + self.noise[0]) * self.gain


def on_meta(*quirk):
    with torch.device("meta"):
        return Wide(*quirk)


ROWS = torch.randn(16, 301, generator=torch.Generator().manual_seed(0))
WIDE = hk.Workload(Wide, ROWS, lambda model, x: (model(x) - x).square().mean(), batch_size=8, steps=3)


def train(workload, strategy="fsdp", **options):
    return hk.train(workload, hk.Recipe(strategy), **{"ranks": 2, "device": "cpu", "quiet": True, **options})


@pytest.mark.parametrize("quirk", [None, "random list", "list of tensors", "reads its weights"])
def test_only_rank_zero_allocates_the_model_unless_that_would_change_it(quirk):
    workload = replace(WIDE, model=lambda: Wide(quirk))
    run = train(workload)
    assert run.summary.loss == pytest.approx(train(workload, "single", ranks=1).summary.loss, rel=1e-5)
    assert ("allocated" in run.logs(1)) == bool(quirk)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_rank_zero_keeps_pretrained_weights(dtype, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    GPT2LMHeadModel(GPT2Config(vocab_size=600, n_embd=128, n_layer=1, n_head=2)).to(dtype).save_pretrained(
        tmp_path
    )

    def load():
        model = GPT2LMHeadModel.from_pretrained(tmp_path)
        print("allocated" if model.lm_head.weight.untyped_storage().nbytes() > 4 else "outline")
        return model

    tokens = torch.randint(600, (8, 16), generator=torch.Generator().manual_seed(0))
    workload = hk.Workload(load, tokens, lambda model, x: model(x, labels=x).loss, batch_size=4, steps=3)
    run = train(workload)
    assert run.summary.loss == pytest.approx(train(workload, "single", ranks=1).summary.loss, rel=1e-5)
    assert "allocated" in run.logs(0) and "allocated" not in run.logs(1)


def test_weights_that_are_not_saved_still_come_from_rank_zero(tmp_path):
    class Adapted(Wide):
        def state_dict(self):
            return {name: value for name, value in super().state_dict().items() if "bias" in name}

        def load_state_dict(self, weights, **_):
            return super().load_state_dict(weights, strict=False)

    torch.save(Adapted().state_dict(), load := tmp_path / "biases.pt")
    sharded, whole = (train(replace(WIDE, model=Adapted), name, load=load) for name in ("fsdp", "ddp"))
    assert sharded.summary.loss == pytest.approx(whole.summary.loss, rel=1e-5)


def test_with_replicas_too():
    def losses():
        from hpcai_kit.training.loop import Plan, train_rank

        train_rank(Plan(WIDE, hk.Recipe("hsdp").on(dist.get_world_size(), 1, 8), "HSDP"))

    found = hk.launch(losses, ranks=4, device="cpu", quiet=True).summary.loss
    assert found == pytest.approx(train(WIDE, "single", ranks=1).summary.loss, rel=1e-5)


@pytest.mark.parametrize("source", ["weights.pt", "weights.safetensors", "ckpt"])
def test_a_model_on_the_meta_device_is_loaded(source, tmp_path):
    train(WIDE, ranks=1, checkpoints=tmp_path / "ckpt")
    load = tmp_path / source if source == "ckpt" else hk.export(tmp_path / "ckpt", tmp_path / source)
    run = train(replace(WIDE, model=on_meta), load=load)
    assert run.summary.loss == pytest.approx(train(WIDE, "ddp", load=load).summary.loss, rel=1e-5)
    assert "allocated" not in run.logs(0) + run.logs(1)


def test_a_model_on_the_meta_device_needs_values_for_everything(tmp_path):
    with pytest.raises(hk.UsageError, match="no load="):
        train(replace(WIDE, model=on_meta))
    torch.save(Wide("unsaved buffer").state_dict(), tmp_path / "weights.pt")
    with pytest.raises(hk.UsageError, match="no saved weights hold shift"):
        train(replace(WIDE, model=lambda: on_meta("unsaved buffer")), load=tmp_path / "weights.pt")
    assert hk.dry_run(replace(WIDE, model=on_meta), hk.Recipe("fsdp"), ranks=2).parameters == 301 * 605
