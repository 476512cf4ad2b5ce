"""hk.Checkpoints in a hand-written loop, and exporting a Hugging Face model."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hpcai_kit as hk


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.head = nn.Linear(5, 7), nn.Linear(7, 1)  # the name that DDP also uses

    def forward(self, x):
        return self.head(self.module(x).tanh())


def loop(folder, how, stop):
    torch.manual_seed(0)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = net = Net()
    if how == "fsdp":
        fully_shard(net, mesh=init_device_mesh("cpu", (ranks,)))
    elif how == "ddp":
        model = torch.compile(DistributedDataParallel(net), disable=True)
    optimizers = [
        torch.optim.AdamW(net.module.parameters(), 0.1),
        torch.optim.SGD(net.head.parameters(), 0.1, 0.9),
    ]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[0], 9)
    saver = hk.Checkpoints(folder, model, optimizers, scheduler, every=1)
    for step in range(saver.resume(), stop):
        x = torch.randn(6, 5)[rank::ranks]
        (model(x) - x[:, :1]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
        with torch.no_grad():
            model(x)  # FSDP's parameters stay gathered after this
        saver.state["seen"] = saver.state.get("seen", 0) + 6
        saver.save_if_due(step + 1)
    saver.save(stop)
    return saver.state["seen"]


def test_a_loop_resumes_under_other_wrappers_on_other_ranks(tmp_path):
    hk.launch(loop, tmp_path / "broken", "fsdp", 3, ranks=2, device="cpu", quiet=True)
    hk.launch(loop, tmp_path / "broken", "ddp", 6, ranks=3, device="cpu", quiet=True)
    assert loop(tmp_path / "broken", "plain", 9) == loop(tmp_path / "whole", "plain", 9) == 54
    broken, whole = (
        torch.load(hk.export(tmp_path / name, tmp_path / "w.pt")) for name in ("broken", "whole")
    )
    torch.testing.assert_close(broken, whole)
    Net().load_state_dict(broken)
    assert sorted(path.name[-1] for path in (tmp_path / "broken").glob("step-*")) == ["8", "9"]


def test_a_loop_saves_before_its_time_limit(tmp_path):
    def endless():
        saver = hk.Checkpoints(tmp_path, Net(), every=None)
        for step in range(1, 10**6):
            time.sleep(0.02)
            saver.save_if_due(step)

    with pytest.raises(hk.RunFailed, match=r"(?s)time limit.*step \d+ is saved"):
        hk.launch(endless, ranks=2, device="cpu", time="4s", quiet=True)
    assert hk.Checkpoints(tmp_path, Net()).resume() > 0


def test_good_checkpoints_are_never_replaced(tmp_path):
    model = Net()
    saver = hk.Checkpoints(tmp_path, model, torch.optim.AdamW(model.parameters()), keep=1)
    saver.save(5)
    with pytest.raises(hk.UsageError, match="Call resume"):
        hk.Checkpoints(tmp_path, model).save(1)
    with pytest.raises(hk.UsageError, match="AdamW with 1 groups, not SGD"):
        hk.Checkpoints(tmp_path, model, torch.optim.SGD(model.parameters())).resume()
    with pytest.raises(hk.UsageError, match="another model's"):
        hk.Checkpoints(tmp_path, nn.Linear(1, 1)).resume()
    with pytest.raises(hk.UsageError, match="in that order"):
        hk.Checkpoints(tmp_path, torch.optim.SGD(model.parameters()), model)
    model.head.bias.data.fill_(torch.nan)
    with pytest.raises(hk.KitError, match="NaN"):
        saver.save(6)
    (tmp_path / "model.safetensors").write_text("an earlier export")
    assert "head.bias" in torch.load(hk.export(tmp_path, tmp_path / "w.pt"))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000005"]


def test_a_hugging_face_model_is_exported_as_a_folder(tmp_path):
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    config.tie_word_embeddings, config.use_cache, config.dtype = True, False, torch.bfloat16
    model = hf.LlamaForCausalLM(config)
    hk.Checkpoints(tmp_path / "ckpt", torch.compile(model)).save(0)
    (tmp_path / "llama-3.2").mkdir()
    (tmp_path / "llama-3.2/tokenizer.json").touch()
    folder = hk.export(tmp_path / "ckpt", tmp_path / "llama-3.2")
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.config.use_cache
    assert not any(report.values()) and (folder / "tokenizer.json").exists()
    assert torch.load(hk.export(tmp_path / "ckpt", tmp_path / "plain.pt")).keys() == model.state_dict().keys()
    again = torch.load(hk.export(folder, tmp_path / "again.pt"))
    assert again.keys() == model.state_dict().keys() - {"lm_head.weight"}
