"""A causal Transformer in three styles.

        norm                positions  MLP            also
gpt2    LayerNorm           learned    GELU
llama   RMS                 rotary     gated SiLU
modern  RMS without a gain  rotary     squared ReLU   normed embedding, queries and keys; outputs start at zero
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.family import Batch, Cache, Family, Outcome, State
from raylm.models.layers import GatedMLP, RMSNorm, advance, attend, remember
from raylm.ops import rotary
from raylm.ops.cross_entropy import capped, head_loss
from raylm.ops.rms_norm import rms_norm
from raylm.ops.squared_relu import squared_relu
from raylm.settings.families import GPTSettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def mlp_width(settings: GPTSettings) -> int:
    usual = _round_up(8 * settings.width // 3, 256) if settings.style == "llama" else 4 * settings.width
    return settings.mlp_width or usual


def _norm(settings: GPTSettings) -> nn.Module:
    if settings.style == "gpt2":
        return nn.LayerNorm(settings.width, settings.norm_eps, bias=settings.bias)
    return RMSNorm(settings.width, settings.norm_eps, gain=settings.style == "llama")


class Attention(nn.Module):
    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        self.heads, self.kv_heads = settings.heads, settings.kv_heads or settings.heads
        self.size = settings.width // settings.heads
        self.dropout = settings.dropout
        self.qk_norm_eps = settings.norm_eps if settings.style == "modern" else None
        self.qkv = nn.Linear(settings.width, (self.heads + 2 * self.kv_heads) * self.size, settings.bias)
        self.out = nn.Linear(settings.width, settings.width, settings.bias)

    def forward(self, x: Tensor, turns: Tensor | None, memory: State | None) -> Tensor:
        # Queries and keys stay together for as long as they are treated alike: [rows, length, heads, size].
        qk, v = self.qkv(x).unflatten(-1, (-1, self.size)).split([self.heads + self.kv_heads, self.kv_heads], 2)
        if turns is not None:
            qk = rotary.rotate(qk, turns)
        if self.qk_norm_eps:
            qk = rms_norm(qk, self.qk_norm_eps)
        q, k = qk.split([self.heads, self.kv_heads], 2)
        dropout = self.dropout if self.training else 0.0
        return self.out(attend(q, remember(memory, "k", k), remember(memory, "v", v), dropout).flatten(2))


class MLP(nn.Module):
    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        self.gelu = {"exact": "none", "tanh": "tanh"}[settings.gelu] if settings.style == "gpt2" else None
        self.up = nn.Linear(settings.width, mlp_width(settings), settings.bias and settings.style == "gpt2")
        self.down = nn.Linear(mlp_width(settings), settings.width, settings.bias and settings.style == "gpt2")

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(F.gelu(x, approximate=self.gelu) if self.gelu else squared_relu(x))


class Block(nn.Module):
    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        self.attention_norm, self.attention = _norm(settings), Attention(settings)
        self.mlp_norm = _norm(settings)
        self.mlp = GatedMLP(settings.width, mlp_width(settings)) if settings.style == "llama" else MLP(settings)
        self.dropout = settings.dropout
        self.mlp_dropout = 0.0 if settings.style == "llama" else settings.dropout

    def forward(self, x: Tensor, turns: Tensor | None, memory: State | None) -> Tensor:
        x = x + F.dropout(self.attention(self.attention_norm(x), turns, memory), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), self.mlp_dropout, self.training)


class GPT(Family):
    sampling = Sampling(stop_at_end=False)
    settings: GPTSettings
    context: int

    def __init__(self, settings: GPTSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.context = settings.context or seq_len
        width, size = settings.width, _round_up(vocabulary.size, settings.vocab_multiple)
        is_tied = settings.style != "modern" if settings.tied is None else settings.tied
        self.embedding = nn.Embedding(size, width)
        self.positions = nn.Embedding(self.context, width) if settings.style == "gpt2" else None
        self.frequencies = rotary.frequencies(width // settings.heads, settings.rope_base)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = _norm(settings)
        self.head = None if is_tied else nn.Linear(width, size, bias=False)
        self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        width, is_modern = self.settings.width, self.settings.style == "modern"
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif name.endswith(("out.weight", "down.weight")):  # These write into the residual stream.
                parameter.normal_(std=0.0 if is_modern else 0.02 / math.sqrt(2 * self.settings.layers))
            elif parameter.ndim > 1:
                parameter.normal_(std=width**-0.5 if is_modern else 0.02)
        if is_modern and self.head is not None:
            self.embedding.weight.normal_()
            self.head.weight.zero_()
        elif is_modern:  # The features start as the token's own embedding, so a larger one would predict a repeat.
            self.embedding.weight.normal_(std=0.005)

    @property
    def output_matrix(self) -> Tensor:
        return (self.head or self.embedding).weight

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        length = ids.shape[1]
        start = advance(cache, length, self.context)
        x, turns = self.embedding(ids), None
        if self.positions is not None:
            x = x + self.positions.weight[start : start + length]
        else:
            turns = rotary.turns(self.frequencies, start, length, x)
        if self.settings.style == "modern":
            x = self.norm(x)
        x = F.dropout(x, self.settings.dropout, self.training)
        for index, block in enumerate(self.blocks):
            x = self.run(block, x, turns, cache.layers[index] if cache else None)
        return self.norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return capped(F.linear(features, self.output_matrix), self.settings.logit_cap)

    def objective(self, batch: Batch, state: State) -> Outcome:
        features = self.features(batch.inputs)
        objective, loss = head_loss(features, self.output_matrix, batch.targets, self.settings.logit_cap)
        return Outcome(objective, {"loss": loss}, state)

    def hidden_matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]

    def input_tables(self) -> list[Tensor]:
        return [table for table in super().input_tables() if table is not self.output_matrix]

    def flops_per_token(self) -> float:
        weights = sum(matrix.numel() for matrix in [*self.hidden_matrices(), self.output_matrix])
        # Causal attention sees half of the row on average, in two products.
        return 6.0 * (weights + self.settings.layers * self.seq_len * self.settings.width)
