"""Hugging Face's BERT, answering questions: it marks where in a passage the answer starts and ends."""

from functools import partial
from importlib.util import find_spec

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset, Subset

from hpcai_kit.base.errors import UsageError
from hpcai_kit.benchmark import squad
from hpcai_kit.benchmark.squad import LENGTH, VOCABULARY, Sample
from hpcai_kit.workloads.definition import Batch, BuiltIn, Source, Workload, one_file
from hpcai_kit.workloads.transformer import Size

SIZES = {  # the published shapes, from BERT-tiny to BERT-large
    "tiny": Size(width=128, depth=2, batch_size=4, lr=1e-3, steps=50),
    "small": Size(width=512, depth=4, batch_size=8, lr=2e-4, steps=100),
    "medium": Size(width=512, depth=8, batch_size=16, lr=1e-4, steps=300),
    "base": Size(width=768, depth=12, batch_size=16, lr=5e-5, steps=300),
    "large": Size(width=1024, depth=24, batch_size=12, lr=3e-5, steps=300),
}
_QUESTION = 16  # tokens


class Generated(Dataset[Sample]):
    """Random tokens with no padding. Token 1 stands at the answer's start and 2 at its end, so loss falls."""

    def __len__(self) -> int:
        return 2**16

    def __getitem__(self, index: int) -> Sample:
        random = np.random.default_rng(range(len(self))[index])
        tokens = random.integers(1000, VOCABULARY, LENGTH)
        start = int(random.integers(_QUESTION, LENGTH - 10))
        end = start + int(random.integers(1, 10))
        tokens[[start, end]] = 1, 2
        return {
            "input_ids": tokens,
            "token_type_ids": (np.arange(LENGTH) >= _QUESTION).astype(np.int64),
            "start_positions": start,
            "end_positions": end,
        }


def build(width: int, depth: int) -> nn.Module:
    """With random weights: nothing is downloaded, and a step is the same work as with trained ones."""
    from transformers import BertConfig, BertForQuestionAnswering

    shape = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": 4 * width}
    heads = width // (32 if width % 64 else 64)
    config = BertConfig.from_dict({"vocab_size": VOCABULARY, "num_attention_heads": heads, **shape})
    model: nn.Module = BertForQuestionAnswering(config)
    return model


def loss(model: nn.Module, batch: Batch) -> Tensor:
    mean: Tensor = model(**batch).loss  # cross-entropy of the start's position, and of the end's
    return mean


def bert(size: Size, data: Source) -> Workload:
    if find_spec("transformers") is None:
        raise UsageError("BERT needs Hugging Face's transformers: pip install 'hpcai-kit[bert]'.")
    samples = squad.read_squad(path) if (path := one_file(data)) else Generated()
    split = len(samples) - min(32, len(samples) // 20)
    return Workload(
        partial(build, size.width, size.depth),
        Subset(samples, range(split)),
        loss,
        batch_size=size.batch_size,
        lr=size.lr,
        steps=size.steps,
        name="bert",
        held_out=Subset(samples, range(split, len(samples))) if split < len(samples) else None,
    )


BUILT_IN = BuiltIn(bert, SIZES, sequence=lambda size: LENGTH)
