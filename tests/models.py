"""Two models that the kit knows nothing about, each made a workload as a user would."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import hpcai_kit as hk


@pytest.fixture(scope="session")
def conv_net():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))

    images = torch.randn(75, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    labels = (images[:, 0].mean((1, 2)) > 0).long()
    return hk.Workload(
        model=lambda: nn.Sequential(stage(3), stage(16), stage(16), nn.Flatten(), nn.Linear(16**3, 2)),
        data=TensorDataset(images[:64], labels[:64]),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        held_out=TensorDataset(images[64:], labels[64:]),
        batch_size=16,
    )


@pytest.fixture(scope="session")
def llama():
    def build():
        from transformers import LlamaConfig, LlamaForCausalLM

        shape = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
        }
        return LlamaForCausalLM(
            LlamaConfig(vocab_size=99, tie_word_embeddings=True, use_cache=False, **shape)
        )

    tokens = torch.randint(99, (40, 32), generator=torch.Generator().manual_seed(0))
    return hk.Workload(
        model=build,
        data=[{"input_ids": row, "labels": row} for row in tokens],
        loss=lambda model, batch: model(**batch).loss,
        batch_size=8,
    )
