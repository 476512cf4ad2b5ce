"""One small training run in each of three frameworks. It prints its losses, averaged over the ranks."""

import json
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

STEPS, BATCH, ACCUMULATION = 6, 4, 2
torch.manual_seed(0)
rows, losses = torch.randint(50, (200, 12)), []


def small_model():
    return nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def per_step(micro_losses):
    dist.all_reduce(means := torch.stack(micro_losses).view(-1, ACCUMULATION).mean(1))
    return (means / dist.get_world_size()).tolist()


def with_trainer():
    import transformers as hf

    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=12))
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = hf.TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:16])
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION), small_model()
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(rows, BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(*parts)
    for _, batch in zip(range(STEPS * ACCUMULATION), loader, strict=False):
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    return per_step(losses)


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small_model()

        def training_step(self, batch):
            losses.append((loss := loss_of(self.net, batch)).detach())
            return loss

        def validation_step(self, batch):
            self.log("held_out", loss_of(self.net, batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        accumulate_grad_batches=ACCUMULATION,
        val_check_interval=6,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), DataLoader(rows, BATCH, num_workers=1), DataLoader(rows[:16], BATCH))
    return per_step(losses)


found = globals()[f"with_{sys.argv[1]}"]()
if dist.get_rank() == 0:
    print(json.dumps(found))
