"""Latent attention and a mixture of experts, after DeepSeek-V3. The routed experts can train one at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.family import Batch, Cache, Family, Group, Outcome, State, Sums
from raylm.models.layers import GatedMLP, RMSNorm, advance, attend, remember
from raylm.ops import full_precision, rotary, wide
from raylm.ops.cross_entropy import IGNORED, head_loss
from raylm.ops.experts import mix_experts
from raylm.settings.families import MoESettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

BIAS_STEP = 0.001


def uses_yarn(settings: MoESettings, seq_len: int) -> bool:
    return seq_len > settings.yarn_seq_len


def _frequencies(settings: MoESettings, seq_len: int) -> tuple[float, ...]:
    size = settings.rotary_head_size
    usual = rotary.frequencies(size, settings.rope_base)
    if not uses_yarn(settings, seq_len):
        return usual

    def pair_with(turns: float) -> float:
        return size * math.log(settings.yarn_seq_len / (2 * math.pi * turns)) / (2 * math.log(settings.rope_base))

    low = max(0, math.floor(pair_with(settings.yarn_beta_fast)))
    high = min(size - 1, math.ceil(pair_with(settings.yarn_beta_slow)))
    slowed = (min(1.0, max(0.0, (pair - low) / (high - low or 0.001))) for pair in range(size // 2))
    return tuple(rate * (1 - share + share / settings.yarn_factor) for rate, share in zip(usual, slowed, strict=True))


class LatentAttention(nn.Module):
    """Keys and values are expanded from one small latent. It and one rotary key are all that decoding remembers."""

    def __init__(self, settings: MoESettings, seq_len: int) -> None:
        super().__init__()
        width, heads, self.rank = settings.width, settings.heads, settings.kv_rank
        self.plain, self.rotary = settings.plain_head_size, settings.rotary_head_size
        self.value = settings.value_head_size
        self.scale = (self.plain + self.rotary) ** -0.5
        if uses_yarn(settings, seq_len):
            self.scale *= (1 + 0.1 * settings.yarn_mscale * math.log(settings.yarn_factor)) ** 2
        self.q_down = nn.Linear(width, settings.q_rank, bias=False) if settings.q_rank else nn.Identity()
        self.q_norm = RMSNorm(settings.q_rank) if settings.q_rank else nn.Identity()
        self.q = nn.Linear(settings.q_rank or width, heads * (self.plain + self.rotary), bias=False)
        self.kv_down = nn.Linear(width, self.rank + self.rotary, bias=False)
        self.kv_norm = RMSNorm(self.rank)
        self.kv_up = nn.Linear(self.rank, heads * (self.plain + self.value), bias=False)
        self.out = nn.Linear(heads * self.value, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor, memory: State | None) -> Tensor:
        sizes = [self.plain, self.rotary]
        q_plain, q_rotary = self.q(self.q_norm(self.q_down(x))).unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        latent, k_rotary = self.kv_down(x).split([self.rank, self.rotary], -1)
        latent = remember(memory, "latent", self.kv_norm(latent))
        k_rotary = remember(memory, "rotary_key", rotary.rotate(k_rotary[:, :, None], turns))
        sizes = [self.plain, self.value]
        k_plain, v = self.kv_up(latent).unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        q = torch.cat([q_plain, rotary.rotate(q_rotary, turns)], -1)
        k = torch.cat([k_plain, k_rotary.expand(-1, -1, q.shape[2], -1)], -1)
        if q.shape[-1] > self.value:  # The fused kernels want one size for all three.
            v = F.pad(v, (0, q.shape[-1] - self.value))
        return self.out(attend(q, k, v, scale=self.scale)[..., : self.value].flatten(2))


class Routing(NamedTuple):
    chosen: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]
    loads: Tensor  # [experts]
    balance: Tensor


class Router(nn.Module):
    bias: Tensor

    def __init__(self, settings: MoESettings) -> None:
        super().__init__()
        self.settings = settings
        self.weight = nn.Parameter(torch.empty(settings.experts, settings.width))
        if settings.router_bias == "logit":
            self.bias = nn.Parameter(torch.zeros(settings.experts))
        elif settings.router_bias == "select":
            self.register_buffer("bias", torch.zeros(settings.experts))

    def forward(self, x: Tensor) -> Routing:
        settings = self.settings
        with full_precision(x):
            scores = F.linear(wide(x), self.weight, self.bias if settings.router_bias == "logit" else None).sigmoid()
        ranked = scores + self.bias if settings.router_bias == "select" else scores
        chosen = ranked.detach().topk(settings.experts_per_token).indices
        weights = scores.gather(1, chosen)
        weights = settings.route_scale * weights / (weights.sum(1, keepdim=True) + 1e-8)
        loads = torch.zeros_like(scores).scatter_(1, chosen, 1.0).sum(0)
        if settings.balance == "normalized":
            scores = settings.experts * scores / scores.sum(1, keepdim=True)
        return Routing(chosen, weights, loads, (loads / chosen.numel() * scores.mean(0)).sum())


class Experts(nn.Module):
    def __init__(self, settings: MoESettings) -> None:
        super().__init__()
        self.router = Router(settings)
        # Separate modules, not one stacked tensor: a frozen expert must get no gradient at all, or decay would move it.
        self.routed = nn.ModuleList(GatedMLP(settings.width, settings.expert_width) for _ in range(settings.experts))
        shared_width = settings.shared_experts * settings.expert_width
        self.shared = GatedMLP(settings.width, shared_width) if shared_width else None

    def forward(self, x: Tensor, only: int | None) -> tuple[Tensor, Routing]:
        tokens = x.flatten(0, 1)
        routing = self.router(tokens)
        experts = dict(enumerate(self.routed)) if only is None else {only: self.routed[only]}
        y = mix_experts(tokens, routing.chosen, routing.weights, experts).view_as(x)
        return y if self.shared is None else y + self.shared(x), routing


class Block(nn.Module):
    def __init__(self, settings: MoESettings, seq_len: int, is_dense: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(settings.width), LatentAttention(settings, seq_len)
        self.mlp_norm = RMSNorm(settings.width)
        self.mlp = GatedMLP(settings.width, settings.mlp_width) if is_dense else Experts(settings)

    def forward(
        self, x: Tensor, turns: Tensor, memory: State | None, only: int | None
    ) -> tuple[Tensor, Routing | None]:
        """The routing is returned rather than noted, so that recomputation cannot count a token twice."""
        x = x + self.attention(self.attention_norm(x), turns, memory)
        z = self.mlp_norm(x)
        y, routing = self.mlp(z, only) if isinstance(self.mlp, Experts) else (self.mlp(z), None)
        return x + y, routing


class MoE(Family):
    sampling = Sampling(stop_at_end=False)
    settings: MoESettings

    def __init__(self, settings: MoESettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.active: int | None = None  # The expert whose turn it is.
        self.frequencies = _frequencies(settings, seq_len)
        self.embedding = nn.Embedding(vocabulary.size, settings.width)
        self.blocks = nn.ModuleList(Block(settings, seq_len, n < settings.dense_layers) for n in range(settings.layers))
        self.norm = RMSNorm(settings.width)
        self.head = nn.Linear(settings.width, vocabulary.size, bias=False)
        for matrix in self.parameters():
            if matrix.ndim == 2:
                nn.init.normal_(matrix, std=0.02 if matrix is self.embedding.weight else 0.02 / matrix.shape[1] ** 0.5)

    @property
    def expert_layers(self) -> list[Experts]:
        return [block.mlp for block in self.blocks if isinstance(block.mlp, Experts)]

    def trunk(self, ids: Tensor, cache: Cache | None = None, only: int | None = None) -> tuple[Tensor, list[Routing]]:
        """With `only`, the other routed experts are left out."""
        x, routings = self.embedding(ids), []
        turns = rotary.turns(self.frequencies, advance(cache, ids.shape[1], self.context), ids.shape[1], x)
        for index, block in enumerate(self.blocks):
            x, routing = self.run(block, x, turns, cache.layers[index] if cache else None, only)
            routings += [routing] if routing else []
        return self.norm(x), routings

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        return self.trunk(ids, cache)[0]

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def flops_per_token(self) -> float:
        """Counts the experts that a token goes through."""
        settings, layers = self.settings, len(self.expert_layers)
        used = settings.experts_per_token / (settings.experts if settings.rotation_steps else 1)
        unused = layers * (settings.experts - used) * 3 * settings.width * settings.expert_width
        head_sizes = settings.plain_head_size + settings.rotary_head_size + settings.value_head_size
        attention = settings.layers * self.seq_len / 2 * settings.heads * head_sizes
        return super().flops_per_token() + 6.0 * (layers * settings.experts * settings.width - unused + attention)

    def parameter_groups(self) -> list[Group]:
        routed = [p for layer in self.expert_layers for p in layer.routed.parameters()]
        routers = [p for layer in self.expert_layers for p in layer.router.parameters()]
        taken = {*routed, *routers}
        rest = [p for p in self.parameters() if p not in taken]
        return [Group("experts", routed), Group("routers", routers, decay_scale=0.0), Group("other", rest)]

    def begin_step(self, step: int) -> bool:
        period = self.settings.rotation_steps
        active = step // period % self.settings.experts if period else None
        if active == self.active:
            return False
        self.active = active
        for layer in self.expert_layers:
            for index, expert in enumerate(layer.routed):
                expert.requires_grad_(index == active)
        return True

    def objective(self, batch: Batch, state: State) -> Outcome:
        features, routings = self.trunk(batch.inputs, only=self.active)
        objective, loss = head_loss(features, self.head.weight, batch.targets)
        # The balance belongs to the micro-batch as a whole, so it is weighted by its targets to make it a sum.
        balance = torch.stack([routing.balance for routing in routings]).sum() * (batch.targets != IGNORED).sum()
        sums = {"loss": loss, "balance": balance.detach(), "loads": torch.stack([it.loads for it in routings])}
        return Outcome(objective + self.settings.balance_weight * balance, sums, state)

    def after_update(self, sums: Sums) -> None:
        if self.settings.router_bias == "select":
            for layer, loads in zip(self.expert_layers, sums["loads"], strict=True):
                layer.router.bias += BIAS_STEP * (loads.mean() - loads).sign().to(layer.router.bias)

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        loads = sums["loads"]  # [layers, experts]
        metrics = {f"moe/load/{index}": share for index, share in enumerate((loads.sum(0) / loads.sum()).tolist())}
        metrics["moe/worst_overload"] = float((loads.amax(1) / loads.mean(1)).max())
        metrics["moe/balance_loss"] = float(sums["balance"] / sums["targets"])
        return metrics if self.active is None else metrics | {"moe/active_expert": self.active}

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        sums = super().evaluate(rows, numbers, unigram)
        if self.active is not None:
            batch = Batch.of_next_tokens(rows, self.vocabulary.end_id).map(lambda tensor: tensor.to(self.device))
            features, scored = self.trunk(batch.inputs, only=self.active)[0], batch.targets != IGNORED
            sums["active_expert_loss"] = self.score(features[scored], batch.targets[scored], unigram)["loss"]
        return sums

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """The loss is that with all experts: no other compares across turns."""
        metrics = super().evaluation_metrics(sums)
        if "active_expert_loss" in sums:
            metrics["active_expert_loss"] = float(sums["active_expert_loss"] / sums["targets"])
        return metrics
