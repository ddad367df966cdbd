"""Counted FLOPs agree with each built-in formula, and with sums worked out by hand for torch's own layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from raylm.models.blueprint import Blueprint
from raylm.models.tracing import trace
from raylm.ops.flop_counting import counting_flops
from raylm.settings.families import parse_model_settings
from raylm.vocabulary import Vocabulary
from tests.support import MODELS

LENGTH = 24
WIDTH = 16
VOCAB_SIZE = 50


def blueprint_of(family, source=None, seq_len=LENGTH, vocab_size=VOCAB_SIZE, **changes):
    settings = parse_model_settings({"family": family} | MODELS.get(family, {}) | changes)
    return Blueprint(settings, Vocabulary(vocab_size, vocab_size - 1), seq_len, source)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt", {}),
        ("gpt", {"style": "gpt2", "mask_documents": True, "vocab_multiple": 64}),
        ("gpt", {"style": "modern", "value_embeddings": True, "token_shift": True}),
        ("moe", {"rotation_steps": 0, "value_head_size": 12}),
        ("moe", {"value_head_size": 12}),
        ("rwkv7", {}),
    ],
)
def test_the_count_equals_the_formula(family, changes):
    blueprint = blueprint_of(family, **changes)
    assert trace(blueprint).flops_per_token == pytest.approx(blueprint.build().flops_per_token(), rel=1e-12)


def excess_multiply_adds(blueprint):
    return (trace(blueprint).flops_per_token - blueprint.build().flops_per_token()) / 6


def test_moe_also_multiplies_the_zeros_that_pad_its_values():
    # Values of 8 channels are padded to the 12 of a query, for 2 heads in 2 layers, over half of the sequence.
    assert excess_multiply_adds(blueprint_of("moe")) == pytest.approx((12 - 8) * 2 * 2 * LENGTH / 2)


def test_the_denoiser_also_runs_its_head_at_unmasked_positions_and_embeds_the_noise_level():
    model = blueprint_of("denoiser").build()
    masked_fraction = 0.5 * 0.5 + 0.5 * (0.05 + 1) / 2
    head = (1 - masked_fraction) * model.embedding.weight.numel()
    once_per_sequence = sum(
        weight.numel() for name, weight in model.named_parameters() if "time" in name and weight.ndim == 2
    )
    assert excess_multiply_adds(blueprint_of("denoiser")) == pytest.approx(head + once_per_sequence / LENGTH)


def test_srcn_also_computes_its_trace_as_a_product():
    # For each window of 8 tokens, a matrix of 9 by 24 sub-steps multiplies the spikes of 4 columns of 16 neurons.
    assert excess_multiply_adds(blueprint_of("srcn")) == pytest.approx(9 * 24 * 4 * 16 / 8)


def causal_encoder(x, dropout):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=dropout, batch_first=True)
    return layer(x, nn.Transformer.generate_square_subsequent_mask(LENGTH), is_causal=True)


MULTIPLY_ADDS_PER_TOKEN = {
    "GRU": (lambda x: nn.GRU(WIDTH, WIDTH, batch_first=True)(x), 6 * WIDTH**2),
    "LSTM of two layers": (lambda x: nn.LSTM(WIDTH, WIDTH, 2)(x), 16 * WIDTH**2),
    "RNN": (lambda x: nn.RNN(WIDTH, 4)(x), 4 * WIDTH + 16),
    "LSTM cell": (lambda x: nn.LSTMCell(WIDTH, WIDTH)(x.flatten(0, 1)), 8 * WIDTH**2),
    "convolution": (lambda x: nn.Conv1d(WIDTH, WIDTH, 3, padding=1)(x.mT), 3 * WIDTH**2),
    "depthwise convolution": (lambda x: nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)(x.mT), 3 * WIDTH),
    "encoder layer": (lambda x: causal_encoder(x, dropout=0.0), 12 * WIDTH**2 + LENGTH * WIDTH),
    "encoder layer with dropout": (lambda x: causal_encoder(x, dropout=0.1), 12 * WIDTH**2 + LENGTH * WIDTH),
    "attention to all positions": (lambda x: F.scaled_dot_product_attention(x, x, x), 2 * LENGTH * WIDTH),
    "attention by hand": (lambda x: torch.einsum("bqc,bkc->bqk", x, x).softmax(-1) @ x, 2 * LENGTH * WIDTH),
    "product with a vector": (lambda x: x @ torch.ones(WIDTH), WIDTH),
    "bilinear": (lambda x: nn.Bilinear(WIDTH, WIDTH, 3)(x, x), 3 * WIDTH**2),
    "FFT and back": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), 2.5 * WIDTH * 4),
}


@pytest.mark.parametrize("name", MULTIPLY_ADDS_PER_TOKEN)
def test_torchs_layers_are_counted(name):
    layer, multiply_adds = MULTIPLY_ADDS_PER_TOKEN[name]
    with counting_flops() as counter:
        layer(torch.ones(3, LENGTH, WIDTH))
    assert counter.total == 2 * multiply_adds * 3 * LENGTH


RECURRENT = """
from torch import nn
import raylm

class Net(nn.Module):
    def __init__(self, vocab_size, width, needs_gpu=False):
        super().__init__()
        self.needs_gpu = needs_gpu
        self.embedding = nn.Embedding(vocab_size, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        assert ids.is_cuda or not self.needs_gpu, "needs a GPU"
        return self.head(self.gru(self.embedding(ids))[0])

class WithFormula(raylm.Family):
    def __init__(self, settings, vocabulary, seq_len):
        super().__init__(settings, vocabulary, seq_len)
        self.net = Net(vocabulary.size, 8)

    def flops_per_token(self):
        return super().flops_per_token() + 1
"""


@pytest.mark.parametrize("width", [512, 65536])
def test_a_users_module_is_counted_at_any_size(width):
    model = blueprint_of("mine.py:Net", RECURRENT, seq_len=4, vocab_size=2048, width=width).build(device="meta")
    assert model.flops_per_token() == 6 * (6 * width**2 + 2048 * width)


def test_a_users_formula_stands_and_may_build_on_the_released_default():
    assert blueprint_of("mine.py:WithFormula", RECURRENT).build().flops_per_token() == 6 * 8 * VOCAB_SIZE + 1


def test_a_model_that_cannot_be_counted_says_so(capsys):
    model = blueprint_of("mine.py:Net", RECURRENT, width=8, needs_gpu=True).build()
    assert model.flops_per_token() == 6 * 8 * VOCAB_SIZE
    assert "needs a GPU" in " ".join(capsys.readouterr().err.split())


def test_gpt_with_a_part_that_cannot_be_counted_falls_back_on_its_formula(capsys):
    source = (
        "from torch import nn\n"
        "class Part(nn.Linear):\n"
        "    def __init__(self, width):\n"
        "        super().__init__(width, width)\n"
        "    def forward(self, x):\n"
        "        raise RuntimeError('needs a GPU')\n"
    )
    stock = blueprint_of("gpt").build()
    model = blueprint_of("gpt", mlp="mine.py:Part").with_sources({"mlp": source}).build()
    # In each of 2 layers, a matrix of 32 by 32 takes the place of three of 32 by 48.
    assert stock.flops_per_token() - model.flops_per_token() == 6 * 2 * (3 * 32 * 48 - 32 * 32)
    assert model.blocks[0].mlp.net.weight in set(model.hidden_matrices())
    assert capsys.readouterr().err.count("RuntimeError") == 1
