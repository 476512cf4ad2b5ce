"""Fine-tune distilgpt2 on the lines of a text file under FSDP, and export it for `from_pretrained`.

    python examples/finetune.py book.txt --nodes 2

If the job is interrupted, the same command goes on from its newest checkpoint.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch
import transformers
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import hpcai_kit as hk

HELD_OUT = 16  # the file's first lines


class Lines(IterableDataset):
    def __init__(self, file, start=0, stop=None):
        self.file, self.start, self.stop = file, start, stop

    def __iter__(self):
        with open(self.file, encoding="utf-8-sig") as lines:
            yield from islice(filter(None, map(str.strip, lines)), self.start, self.stop)


def make_optimizer(model):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=5e-5)


def make_workload(name, tokenizer, file, steps):
    def collate(lines):
        batch = tokenizer(lines, padding=True, truncation=True, max_length=128, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return hk.Workload(
        model=lambda: AutoModelForCausalLM.from_pretrained(name),  # in eval mode; .train() adds dropout
        data=Lines(file, start=HELD_OUT),
        held_out=Lines(file, stop=HELD_OUT),
        collate=collate,
        loss=lambda model, batch: model(**batch).loss,
        optimizer=make_optimizer,
        scheduler=lambda optimizer, steps: transformers.get_cosine_schedule_with_warmup(
            optimizer, steps // 10, steps
        ),
        batch_size=8,
        steps=steps,
        name="distilgpt2",
    )


def log(step, values):
    print(f"step {step}:", ", ".join(f"{name} {value:.4g}" for name, value in values.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("finetuned"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=10, help="steps between validations and checkpoints")
    parser.add_argument("--nodes", type=int)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    run = hk.train(
        make_workload(args.model, tokenizer, args.text.resolve(strict=True), args.steps),
        hk.Recipe("fsdp"),
        nodes=args.nodes,
        eval_every=args.every,
        on_step=log,
        checkpoints=args.out / "checkpoints",
        checkpoint_every=args.every,
    )
    tokenizer.save_pretrained(hk.export(args.out / "checkpoints", args.out / "model"))
    hk.plot_savings(run).savefig(args.out / "run.png")


if __name__ == "__main__":
    main()
