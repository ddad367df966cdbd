"""The `gpt` family: a causal, pre-norm Transformer in one of three styles.

    style    norm                   positions   MLP
    gpt2     LayerNorm              learned     GELU
    llama    RMS                    rotary      SwiGLU
    modern   RMS without a weight   rotary      squared ReLU

The modern style also normalises the embeddings, queries and keys, and its output projections start at zero.
The llama style has options for Llama 3.1's scaled rotary frequencies, Qwen 2's biases and Qwen 3's QK norm.
`raylm.models.speedrun` has optional parts that make it learn more from each token, and `raylm.models.gpt_parts` puts a
user's module in place of the attention or the MLP.

Sources: Radford et al., "Language Models are Unsupervised Multitask Learners" (2019), for gpt2; Touvron et al.,
"Llama 2: Open Foundation and Fine-Tuned Chat Models" (2023), for llama; and Karpathy's nanochat, for modern.

Shapes:
    ids     [batch, length]
    x       [batch, length, width], the residual stream
    q       [batch, length, heads, head_size]
    k, v    [batch, length, kv_heads, head_size]
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.documents import Documents, document_starts, find_documents
from raylm.models.dropout import attend_with_dropout, dropout, seeds_by_layer
from raylm.models.family import TRAINING_FLOPS_PER_MULTIPLY_ADD, Family
from raylm.models.layers import GatedMLP, RMSNorm, advance_cache, append_to_cache, attend
from raylm.models.rows import is_prompted
from raylm.models.speedrun import BigramEmbedding, ResidualWeights, TokenShift
from raylm.models.structures import Batch, Cache, Group, LayerCache, Outcome, State
from raylm.ops import matmul_dtype
from raylm.ops.cross_entropy import head_loss, soft_cap
from raylm.ops.rms_norm import rms_norm
from raylm.ops.rotary import apply_rotary, llama3_scaled, rotary_frequencies, rotary_table
from raylm.ops.squared_relu import squared_relu
from raylm.settings.families import GPTSettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

MLP_EXPANSION = 4  # GPT-2's MLP is four times as wide as the residual stream.
LLAMA_MLP_MULTIPLE = 256  # Llama rounds its MLP's width up to a multiple of this.
INIT_STD = 0.02  # GPT-2's standard deviation for initial weights.

# In the modern style, the blocks add nothing at first, so the features are the input token's own embedding. With tied
# weights and a larger embedding than this, a new model would confidently predict that the token repeats.
MODERN_TIED_EMBEDDING_STD = 0.005

# The residual weights and token shifts must move by about 1 in a short run, so they get a larger learning rate.
MIXING_LR_SCALE = 5.0

GELU_APPROXIMATIONS = {"exact": "none", "tanh": "tanh"}  # From `model.gelu` to the argument of `F.gelu`.


def mlp_width(settings: GPTSettings) -> int:
    """Return the MLP's hidden width: `model.mlp_width` if it is set, and otherwise the style's usual one."""
    if settings.mlp_width:
        return settings.mlp_width
    width = MLP_EXPANSION * settings.width
    if settings.style == "llama":  # SwiGLU has three matrices and not two, so 2/3 of the width gives the same size.
        return _round_up(2 * width // 3, LLAMA_MLP_MULTIPLE)
    return width


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _make_norm(settings: GPTSettings) -> nn.Module:
    if settings.style == "gpt2":
        return nn.LayerNorm(settings.width, settings.norm_eps, bias=settings.bias)
    return RMSNorm(settings.width, settings.norm_eps, gain=settings.style == "llama")


def _frequencies(settings: GPTSettings) -> tuple[float, ...]:
    frequencies = rotary_frequencies(settings.channels_per_head, settings.rope_base)
    if settings.rope_factor is None:
        return frequencies
    assert settings.rope_original_context and settings.rope_low_freq_factor and settings.rope_high_freq_factor
    return llama3_scaled(
        frequencies,
        settings.rope_factor,
        settings.rope_original_context,
        low=settings.rope_low_freq_factor,
        high=settings.rope_high_freq_factor,
    )


class Attention(nn.Module):
    """Causal self-attention. With fewer `kv_heads` than `heads`, it is grouped-query attention."""

    dropout_seeds: Tensor | None = None  # See `GPT.separate_sequences`.

    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        self.heads = settings.heads
        self.kv_heads = settings.kv_heads or settings.heads
        self.size = settings.channels_per_head
        self.dropout = settings.dropout
        self.qk_norm_eps = settings.norm_eps if settings.style == "modern" else None
        has_qkv_bias = bool(settings.bias or settings.qkv_bias)
        self.qkv = nn.Linear(settings.width, (self.heads + 2 * self.kv_heads) * self.size, bias=has_qkv_bias)
        self.out = nn.Linear(self.heads * self.size, settings.width, bias=settings.bias)
        self.q_norm = RMSNorm(self.size, settings.norm_eps) if settings.qk_norm else None
        self.k_norm = RMSNorm(self.size, settings.norm_eps) if settings.qk_norm else None

    def forward(
        self,
        x: Tensor,
        rotary: Tensor | None,
        layer_cache: LayerCache | None,
        value_embeddings: Tensor | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, self.size))

        # Queries and keys stay in one tensor while they are treated alike, which halves the number of calls.
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=2)
        if self.q_norm and self.k_norm:  # These norms have weights, so they do not commute with the rotation.
            q, k = qk.split([self.heads, self.kv_heads], dim=2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k)], dim=2).to(v.dtype)
        if rotary is not None:
            qk = apply_rotary(qk, rotary)
        if self.qk_norm_eps:
            qk = rms_norm(qk, self.qk_norm_eps)
        q, k = qk.split([self.heads, self.kv_heads], dim=2)
        if value_embeddings is not None:
            v = v + value_embeddings.view_as(v).to(v.dtype)

        k = append_to_cache(layer_cache, "k", k)
        v = append_to_cache(layer_cache, "v", v)
        bias = documents.attention_bias if documents else None
        if self.training and self.dropout_seeds is not None:
            attended = attend_with_dropout(q, k, v, self.dropout, self.dropout_seeds, bias)
        else:
            attended = attend(q, k, v, dropout=self.dropout if self.training else 0.0, bias=bias)
        return self.out(attended.flatten(2))


class MLP(nn.Module):
    """The two-layer MLP of the gpt2 style, with GELU, and of the modern style, with squared ReLU."""

    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        is_gpt2 = settings.style == "gpt2"
        has_bias = settings.bias and is_gpt2
        self.gelu = GELU_APPROXIMATIONS[settings.gelu] if is_gpt2 else None
        self.up = nn.Linear(settings.width, mlp_width(settings), bias=has_bias)
        self.down = nn.Linear(mlp_width(settings), settings.width, bias=has_bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        hidden = F.gelu(hidden, approximate=self.gelu) if self.gelu else squared_relu(hidden)
        return self.down(hidden)


class Block(nn.Module):
    dropout_seeds: Tensor | None = None

    def __init__(self, settings: GPTSettings) -> None:
        super().__init__()
        is_llama = settings.style == "llama"
        self.attention_norm = _make_norm(settings)
        self.attention = Attention(settings)
        self.mlp_norm = _make_norm(settings)
        self.mlp = GatedMLP(settings.width, mlp_width(settings)) if is_llama else MLP(settings)
        self.dropout = settings.dropout
        self.mlp_dropout = 0.0 if is_llama else settings.dropout
        self.residual_weights = ResidualWeights() if settings.residual_weights else None
        self.attention_shift = TokenShift(settings.width, "attention_input") if settings.token_shift else None
        self.mlp_shift = TokenShift(settings.width, "mlp_input") if settings.token_shift else None

    def forward(
        self,
        x: Tensor,
        rotary: Tensor | None,
        layer_cache: LayerCache | None,
        embeddings: Tensor | None = None,
        value_embeddings: Tensor | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        starts = documents.starts if documents else None
        if self.residual_weights:
            x = self.residual_weights(x, embeddings)

        attention_input = self.attention_norm(x)
        if self.attention_shift:
            attention_input = self.attention_shift(attention_input, layer_cache, starts)
        if value_embeddings is None and documents is None:  # A user's subclass may take only these arguments.
            attention_output = self.attention(attention_input, rotary, layer_cache)
        else:
            attention_output = self.attention(attention_input, rotary, layer_cache, value_embeddings, documents)
        x = x + dropout(attention_output, self.dropout, self.training, self.dropout_seeds)

        mlp_input = self.mlp_norm(x)
        if self.mlp_shift:
            mlp_input = self.mlp_shift(mlp_input, layer_cache, starts)
        return x + dropout(self.mlp(mlp_input), self.mlp_dropout, self.training, self.dropout_seeds, site=1)


class GPT(Family):
    sampling = Sampling(stop_at_end=False)
    settings: GPTSettings
    context: int
    dropout_seeds: Tensor | None = None
    uses_cache = True  # If not, generation reads the whole context for each token.

    def __init__(self, settings: GPTSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        if settings.start_id is not None and settings.start_id >= vocabulary.size:
            raise UserError(f"model.start_id={settings.start_id} is not among the {vocabulary.size:,} token ids.")
        self.context = settings.context or seq_len
        padded_vocab_size = _round_up(vocabulary.size, settings.vocab_multiple)
        is_tied = settings.tied
        if is_tied is None:
            is_tied = settings.style != "modern"

        self.embedding = nn.Embedding(padded_vocab_size, settings.width)
        self.positions = nn.Embedding(self.context, settings.width) if settings.style == "gpt2" else None
        self.frequencies = _frequencies(settings)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = _make_norm(settings)
        self.head = None if is_tied else nn.Linear(settings.width, padded_vocab_size, bias=False)
        self._initialise()

        self.bigrams = BigramEmbedding(settings.bigram_rows, settings.width) if settings.bigram_rows else None
        self.value_tables = nn.ModuleDict()  # By the index of the block.
        if settings.value_embeddings:
            value_width = settings.channels_per_head * (settings.kv_heads or settings.heads)
            for index in range(settings.layers - 1, -1, -2):  # The last block, and every second one before it.
                self.value_tables[str(index)] = nn.Embedding(padded_vocab_size, value_width)

    @torch.no_grad()
    def _initialise(self) -> None:
        is_modern = self.settings.style == "modern"
        if is_modern:
            std = self.settings.width**-0.5
            residual_std = 0.0
        else:
            std = INIT_STD
            # Each layer adds to the residual stream twice. This keeps the total variance the same at any depth.
            residual_std = INIT_STD / math.sqrt(2 * self.settings.layers)

        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif name.endswith(("out.weight", "down.weight")):  # These write into the residual stream.
                parameter.normal_(std=residual_std)
            elif parameter.ndim > 1:
                parameter.normal_(std=std)

        if not is_modern:
            return
        if self.head is None:
            self.embedding.weight.normal_(std=MODERN_TIED_EMBEDDING_STD)
        else:
            self.embedding.weight.normal_()
            self.head.weight.zero_()

    @property
    def output_matrix(self) -> Tensor:
        """The weight that maps features to logits. With tied weights, it is the embedding table."""
        return self.embedding.weight if self.head is None else self.head.weight

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        cache = cache if self.uses_cache else None
        length = ids.shape[1]
        start = advance_cache(cache, length, self.context)

        x = self.embedding(ids)
        starts = None
        documents = None
        if self.settings.mask_documents:
            starts = document_starts(ids, self.vocabulary.end_id, self.settings.start_id)
            documents = find_documents(starts, start, cache, matmul_dtype(x))

        rotary = None
        if self.positions is None:  # Rotary attention depends only on distances, so it need not restart in a document.
            rotary = rotary_table(self.frequencies, start, length, like=x)
        elif documents:
            x = x + self.positions(documents.positions)
        else:
            x = x + self.positions.weight[start : start + length]
        if self.settings.style == "modern":
            x = self.norm(x)  # This norm has no weight, so it can serve at both ends of the network.
        if self.bigrams:
            x = x + self.bigrams(ids, cache.layers[0] if cache else None, starts)
        x = dropout(x, self.settings.dropout, self.training, self.dropout_seeds)

        embeddings = x if self.settings.residual_weights else None
        for index, block in enumerate(self.blocks):
            layer_cache = cache.layers[index] if cache else None
            inputs: list[object] = [x, rotary, layer_cache]
            if self.settings.residual_weights or self.settings.value_embeddings or documents:
                inputs += [embeddings, self._value_embeddings(ids, index), documents]
            x = self.run(block, *inputs)
        return self.norm(x)

    def _value_embeddings(self, ids: Tensor, block_index: int) -> Tensor | None:
        key = str(block_index)
        return self.value_tables[key](ids) if key in self.value_tables else None

    def logits(self, features: Tensor) -> Tensor:
        return soft_cap(F.linear(features, self.output_matrix), self.settings.logit_cap)

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        """A model with a start token learns to end each document with the end id, and then reads the start id."""
        (batch,) = super().updates(rows, random)
        if self.settings.start_id is None:
            return [batch]
        # A sequence with a prompt is one example, in which an end id ends a turn of the chat and must stay.
        holds_documents = torch.tensor([not is_prompted(row) for row in rows])
        is_boundary = (batch.inputs == self.vocabulary.end_id) & holds_documents[:, None]
        return [replace(batch, inputs=batch.inputs.masked_fill(is_boundary, self.settings.start_id))]

    def separate_sequences(self, seeds: np.ndarray) -> None:
        if not self.settings.dropout:
            return
        layers = [module for module in self.modules() if hasattr(module, "dropout_seeds")]
        for layer, layer_seeds in zip(layers, seeds_by_layer(seeds, len(layers), self.device), strict=True):
            layer.dropout_seeds = layer_seeds

    def objective(self, batch: Batch, state: State) -> Outcome:
        features = self.features(batch.inputs)
        objective, loss = head_loss(
            features, self.output_matrix, batch.targets, cap=self.settings.logit_cap, compile=self.compiled is not None
        )
        return Outcome(objective, {"loss": loss}, state)

    def parameter_groups(self) -> list[Group]:
        mixers = [module for module in self.modules() if isinstance(module, ResidualWeights | TokenShift)]
        mixing = [parameter for module in mixers for parameter in module.parameters()]
        groups = super().parameter_groups()
        if not mixing:
            return groups

        taken = set(mixing)
        for group in groups:
            group.parameters[:] = [parameter for parameter in group.parameters if parameter not in taken]
        return [*groups, Group("mixing", mixing, lr_scale=MIXING_LR_SCALE, decay_scale=0.0)]

    def hidden_matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]

    def input_tables(self) -> list[Tensor]:
        return [table for table in super().input_tables() if table is not self.output_matrix]

    def flops_per_token(self) -> float:
        weights = sum(matrix.numel() for matrix in [*self.hidden_matrices(), self.output_matrix])
        # Attention makes two products, but a causal query sees only half of the sequence on average.
        attention = self.settings.layers * self.seq_len * self.settings.heads * self.settings.channels_per_head
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * (weights + attention)
