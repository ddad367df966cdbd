"""The `moe` family: a causal Transformer with latent attention and a mixture of experts.

The first `dense_layers` blocks have an ordinary MLP. In the others, a router sends each token to k of the routed
experts, and every token also goes through the shared expert. `raylm.models.latent_attention` has the attention layer.

With `model.rotation_steps`, the routed experts take turns to train. Only the active expert, which has the same index
in every layer, runs and gets gradients. Generation and the validation loss always use all experts.

Source: DeepSeek-AI, "DeepSeek-V3 Technical Report" (2024). Expert rotation is not part of that model.

Shapes, where tokens = batch × length and k = experts_per_token:
    ids               [batch, length]
    x                 [batch, length, width], the residual stream
    scores            [tokens, experts]
    chosen, weights   [tokens, k]
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.documents import Documents, document_starts, find_documents
from raylm.models.family import TRAINING_FLOPS_PER_MULTIPLY_ADD, Family
from raylm.models.latent_attention import LatentAttention, yarn_frequencies
from raylm.models.latent_attention import uses_yarn as uses_yarn  # Users' stored families may import it from here.
from raylm.models.layers import GatedMLP, RMSNorm, advance_cache
from raylm.models.structures import Batch, Cache, Group, LayerCache, Outcome, State, Sums
from raylm.ops import dispatch, full_precision, matmul_dtype, upcast
from raylm.ops.cross_entropy import IGNORED, head_loss
from raylm.ops.experts import masked_expert, mix_experts, mix_experts_grouped, mix_experts_plain, use_grouped_products
from raylm.ops.rotary import rotary_table
from raylm.ops.value_padding import should_pad_values
from raylm.settings.families import MoESettings
from raylm.settings.sampling import Sampling
from raylm.vocabulary import Vocabulary

BIAS_STEP = 0.001  # How far an update moves a router's "select" bias. This is DeepSeek-V3's "bias update speed".
ROUTING_EPS = 1e-8  # Prevents a division by zero if all of a token's chosen scores underflow.

# The embedding's initial standard deviation. Every other matrix divides it by the square root of its input width. That
# is unusually small, and follows the implementation that this family reproduces.
INIT_STD = 0.02

# On a GPU without grouped products, running every expert on every token multiplies the routed experts' FLOPs and
# activations by experts / k. Above this factor, the tokens are sorted, although each layer then stalls the host.
MAX_MASKING_FACTOR = 4

# A function that maps the tokens, `chosen` and `weights` to the weighted sum of one layer's routed experts.
Mixer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Routing(NamedTuple):
    """What one layer's router decided for a micro-batch."""

    chosen: Tensor  # [tokens, k]: the indices of each token's experts.
    weights: Tensor  # [tokens, k]: the weights of their outputs.
    loads: Tensor  # [experts]: how many tokens chose each expert.
    balance: Tensor  # The auxiliary load-balancing loss: a scalar for one sequence, and otherwise [sequences].
    scores: Tensor | None = None  # [tokens, experts]: the scores that `balance` was computed from.


class Router(nn.Module):
    """Scores the experts for each token, and chooses the k best.

    `model.router_bias` picks the role of the bias. With "logit", it is a parameter that is added before the sigmoid.
    With "select", it is a buffer that affects only which experts are chosen, and `MoE.after_update` adjusts it. With
    "none", there is no bias.
    """

    bias: Tensor

    def __init__(self, settings: MoESettings) -> None:
        super().__init__()
        self.settings = settings
        self.weight = nn.Parameter(torch.empty(settings.experts, settings.width))
        if settings.router_bias == "logit":
            self.bias = nn.Parameter(torch.zeros(settings.experts))
        elif settings.router_bias == "select":
            self.register_buffer("bias", torch.zeros(settings.experts))

    def forward(self, x: Tensor, sequences: int = 1) -> Routing:
        """Route x [tokens, width]. The tokens are those of this many sequences, each with its own balance loss."""
        settings = self.settings
        logit_bias = self.bias if settings.router_bias == "logit" else None
        with full_precision(x):
            scores = F.linear(upcast(x), self.weight, logit_bias).sigmoid()

        selection_scores = scores + self.bias if settings.router_bias == "select" else scores
        chosen = selection_scores.detach().topk(settings.experts_per_token).indices
        chosen_scores = scores.gather(1, chosen)
        weights = settings.route_scale * chosen_scores / (chosen_scores.sum(1, keepdim=True) + ROUTING_EPS)

        is_chosen = torch.zeros_like(scores).scatter_(1, chosen, 1.0)
        if settings.balance == "normalized":
            # Otherwise the router could lower the loss just by shrinking all scores. Perfect balance then gives 1.
            scores = settings.experts * scores / scores.sum(1, keepdim=True)
        loads = is_chosen.unflatten(0, (sequences, -1)).sum(1)  # [sequences, experts]
        load_fractions = loads / (chosen.numel() // sequences)
        mean_scores = scores.unflatten(0, (sequences, -1)).mean(1)
        balance = (load_fractions * mean_scores).sum(1).squeeze(0)
        return Routing(chosen=chosen, weights=weights, loads=loads.sum(0), balance=balance, scores=scores)


def _without_padding(routing: Routing, is_token: Tensor) -> Routing:
    """Count the loads and the balance loss again, over only the positions at which `is_token` [batch, length] holds."""
    if routing.scores is None:  # A user's own router may not give them.
        return routing
    scores = routing.scores.unflatten(0, is_token.shape)  # [batch, length, experts]
    counted = is_token.to(scores.dtype)[:, :, None]
    is_chosen = torch.zeros_like(routing.scores).scatter_(1, routing.chosen, 1.0).view_as(scores)
    loads = (is_chosen * counted).sum(1)  # [batch, experts]
    # A sequence without targets has no counted position.
    load_fractions = loads / loads.sum(1, keepdim=True).clamp(min=1)
    mean_scores = (scores * counted).sum(1) / counted.sum(1).clamp(min=1)
    return routing._replace(loads=loads.sum(0), balance=(load_fractions * mean_scores).sum(1))


class Experts(nn.Module):
    """The mixture-of-experts layer, which takes the place of a block's MLP."""

    balances_each_sequence = False  # If not, the balance loss is taken over the whole micro-batch.

    def __init__(self, settings: MoESettings) -> None:
        super().__init__()
        self.router = Router(settings)
        # The experts are separate modules and not one stacked tensor, because a frozen expert must get no gradient at
        # all. Given a gradient of zero, the optimizer would still apply weight decay to it.
        self.routed = nn.ModuleList(GatedMLP(settings.width, settings.expert_width) for _ in range(settings.experts))
        shared_width = settings.shared_experts * settings.expert_width
        self.shared = GatedMLP(settings.width, shared_width) if shared_width else None

    def forward(self, x: Tensor, only: int | Mixer | None) -> tuple[Tensor, Routing]:
        """If `only` is an expert's index, route as usual, but leave the other routed experts out of the sum.

        The result of `choose_mixer` may take the place of `only`.
        """
        tokens = x.flatten(0, 1)
        routing = self.router(tokens, len(x)) if self.balances_each_sequence else self.router(tokens)
        mix = only if callable(only) else _SortedMixer(self.routed, only)

        y = mix(tokens, routing.chosen, routing.weights).view_as(x)
        if self.shared is not None:
            y = y + self.shared(x)
        return y, routing

    def choose_mixer(self, x: Tensor, only: int | None) -> Mixer:
        """Return the best way to run all routed experts, or only one, on this device and in this precision.

        Call this outside compiled code, which can neither try a fast path nor pick an expert without recompiling.
        """
        settings = self.router.settings
        if dispatch.device_type(x) == "cpu":
            return _SortedMixer(self.routed, only)
        if only is not None:
            # The compiled block sees one trainable expert and a tensor, and those look the same in every turn.
            index = torch.full((), only, device=x.device)
            return partial(masked_expert, index=index, expert=self.routed[only])
        if use_grouped_products(x, settings.experts, settings.expert_width):
            return partial(_mix_grouped, routed=cast(list[GatedMLP], list(self.routed)))
        if settings.experts <= MAX_MASKING_FACTOR * settings.experts_per_token:
            return partial(mix_experts_plain, experts=dict(enumerate(self.routed)))
        return _SortedMixer(self.routed, only)


class _SortedMixer:
    """Runs each expert on its own tokens. The compiler does not look inside, so a rotation recompiles nothing."""

    def __init__(self, routed: nn.ModuleList, only: int | None) -> None:
        self.experts = dict(enumerate(routed)) if only is None else {only: routed[only]}
        self.expert_count = len(routed)

    @torch.compiler.disable
    def __call__(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return mix_experts(tokens, chosen, weights, self.experts, self.expert_count)


def _mix_grouped(tokens: Tensor, chosen: Tensor, weights: Tensor, routed: list[GatedMLP]) -> Tensor:
    """Stack the experts' matrices for the grouped products. Compiled, this is one pass with their cast to bf16."""
    gates_and_ups = [linear.weight for expert in routed for linear in (expert.gate, expert.up)]
    gate_up = torch.cat(gates_and_ups).unflatten(0, (len(routed), -1))
    down = torch.stack([expert.down.weight for expert in routed])
    return mix_experts_grouped(tokens, chosen, weights, gate_up, down)


class Block(nn.Module):
    def __init__(self, settings: MoESettings, seq_len: int, is_dense: bool) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(settings.width)
        self.attention = LatentAttention(settings, seq_len)
        self.mlp_norm = RMSNorm(settings.width)
        self.mlp = GatedMLP(settings.width, settings.mlp_width) if is_dense else Experts(settings)

    def forward(
        self,
        x: Tensor,
        rotary: Tensor,
        layer_cache: LayerCache | None,
        only: int | Mixer | None,
        documents: Documents | None = None,
    ) -> tuple[Tensor, Routing | None]:
        """Return the new residual stream and the routing, which is None in a dense block.

        The routing is returned and not stored, because activation checkpointing runs the block twice and would count
        each token twice.
        """
        masking = [documents] if documents else []  # A user's subclass of the attention may not take it.
        x = x + self.attention(self.attention_norm(x), rotary, layer_cache, *masking)
        normed = self.mlp_norm(x)
        if not isinstance(self.mlp, Experts):
            return x + self.mlp(normed), None
        y, routing = self.mlp(normed, only)
        return x + y, routing


class MoE(Family):
    sampling = Sampling(stop_at_end=False)
    settings: MoESettings

    def __init__(self, settings: MoESettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.active: int | None = None  # The routed expert that is training, or None if all are.
        self.frequencies = yarn_frequencies(settings, seq_len)
        self.embedding = nn.Embedding(vocabulary.size, settings.width)
        self.blocks = nn.ModuleList(
            Block(settings, seq_len, is_dense=layer < settings.dense_layers) for layer in range(settings.layers)
        )
        self.norm = RMSNorm(settings.width)
        self.head = nn.Linear(settings.width, vocabulary.size, bias=False)

        for parameter in self.parameters():
            if parameter is self.embedding.weight:
                nn.init.normal_(parameter, std=INIT_STD)
            elif parameter.ndim == 2:
                input_width = parameter.shape[1]
                nn.init.normal_(parameter, std=INIT_STD / input_width**0.5)

    @property
    def expert_layers(self) -> list[Experts]:
        return [block.mlp for block in self.blocks if isinstance(block.mlp, Experts)]

    def trunk(self, ids: Tensor, cache: Cache | None = None, only: int | None = None) -> tuple[Tensor, list[Routing]]:
        """Return the features and each expert layer's routing. With `only`, the other routed experts are left out."""
        length = ids.shape[1]
        x = self.embedding(ids)
        start = advance_cache(cache, length, self.context)
        rotary = rotary_table(self.frequencies, start, length, like=x)
        qk_size = self.settings.plain_head_size + self.settings.rotary_head_size
        pads_values = should_pad_values(x, qk_size, self.settings.value_head_size)
        masking = []  # A user's subclass of the block may not take this argument.
        if self.settings.mask_documents:
            starts = document_starts(ids, self.vocabulary.end_id)
            masking.append(find_documents(starts, start, cache, matmul_dtype(x)))

        routings = []
        for index, block in enumerate(self.blocks):
            layer_cache = cache.layers[index] if cache else None
            cast(Block, block).attention.pads_values = pads_values
            # A user's subclass of `Experts` may know nothing of mixers, so it gets the index.
            mixer = block.mlp.choose_mixer(x, only) if type(block.mlp) is Experts else only
            x, routing = self.run(block, x, rotary, layer_cache, mixer, *masking)
            if routing is not None:
                routings.append(routing)
        return self.norm(x), routings

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        features, _ = self.trunk(ids, cache)
        return features

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def flops_per_token(self) -> float:
        """Count only the experts that a token needs, on average, even if a GPU runs more of them under a mask."""
        settings = self.settings
        expert_layers = len(self.expert_layers)
        experts_used: float = settings.experts_per_token
        if settings.rotation_steps:  # A token then goes through a routed expert only if it chose the active one.
            experts_used /= settings.experts

        # The base class counts every nn.Linear, which includes all three matrices of every expert, but no router.
        unused = expert_layers * (settings.experts - experts_used) * 3 * settings.width * settings.expert_width
        routers = expert_layers * settings.experts * settings.width
        # A causal query sees half of the sequence on average.
        head_sizes = settings.plain_head_size + settings.rotary_head_size + settings.value_head_size
        attention = settings.layers * self.seq_len / 2 * settings.heads * head_sizes
        return super().flops_per_token() + TRAINING_FLOPS_PER_MULTIPLY_ADD * (routers - unused + attention)

    def parameter_groups(self) -> list[Group]:
        """Weight decay applies to everything but the routers."""
        experts = [parameter for layer in self.expert_layers for parameter in layer.routed.parameters()]
        routers = [parameter for layer in self.expert_layers for parameter in layer.router.parameters()]
        grouped = set(experts + routers)
        other = [parameter for parameter in self.parameters() if parameter not in grouped]
        return [Group("experts", experts), Group("routers", routers, decay_scale=0.0), Group("other", other)]

    def begin_step(self, step: int) -> bool:
        """With rotation, move on to the next expert every `rotation_steps` steps, and freeze all the others."""
        rotation_steps = self.settings.rotation_steps
        active = (step // rotation_steps) % self.settings.experts if rotation_steps else None
        if active == self.active:
            return False

        self.active = active
        for layer in self.expert_layers:
            for index, expert in enumerate(layer.routed):
                expert.requires_grad_(index == active)
        return True

    def separate_sequences(self, seeds: np.ndarray) -> None:
        """Use DeepSeek-V3's sequence-wise balance loss."""
        for layer in self.expert_layers:
            layer.balances_each_sequence = True

    def objective(self, batch: Batch, state: State) -> Outcome:
        """The objective is the cross-entropy plus `balance_weight` times the balance losses of all layers."""
        features, routings = self.trunk(batch.inputs, only=self.active)
        objective, loss = head_loss(features, self.head.weight, batch.targets, compile=self.compiled is not None)

        if batch.is_padded:
            # Padding follows a sequence's last target. It is all one token, so it would overload a few experts.
            is_token = (batch.targets != IGNORED).flip(1).cumsum(1).flip(1) > 0
            routings = [_without_padding(routing, is_token) for routing in routings]

        # Counting a sequence's balance loss once for each of its targets makes it a sum, as the training loop expects.
        target_counts = (batch.targets != IGNORED).sum(1)
        balance = (torch.stack([routing.balance for routing in routings]).sum(0) * target_counts).sum()
        loads = torch.stack([routing.loads for routing in routings])  # [expert layers, experts]

        sums = {"loss": loss, "balance": balance.detach(), "loads": loads}
        return Outcome(objective + self.settings.balance_weight * balance, sums, state)

    def after_update(self, sums: Sums) -> None:
        """Balance the load as DeepSeek-V3 does: raise the bias of underused experts, and lower that of the others."""
        if self.settings.router_bias != "select":
            return
        loads = sums["loads"]  # [expert layers, experts], on the CPU.
        biases = [layer.router.bias for layer in self.expert_layers]
        directions = (loads.mean(1, keepdim=True) - loads).sign()
        # One copy serves all layers, and the host does not wait for the optimizer's kernels that are queued before it.
        changes = BIAS_STEP * directions.to(biases[0], non_blocking=True)
        torch._foreach_add_(biases, changes.unbind())

    def training_metrics(self, sums: Sums) -> dict[str, float]:
        loads = sums["loads"]  # [expert layers, experts]
        load_fractions = loads.sum(0) / loads.sum()
        overload_by_layer = loads.amax(1) / loads.mean(1)

        metrics = {f"moe/load/{index}": fraction for index, fraction in enumerate(load_fractions.tolist())}
        metrics["moe/worst_overload"] = float(overload_by_layer.max())
        metrics["moe/balance_loss"] = float(sums["balance"] / sums["targets"])
        if self.active is not None:
            metrics["moe/active_expert"] = self.active
        return metrics

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        """Score with all experts and, under rotation, once more with the active expert alone."""
        sums = super().evaluate(rows, numbers, unigram)
        if self.active is not None:
            batch = Batch.of_next_tokens(rows, self.vocabulary.end_id).map(lambda tensor: tensor.to(self.device))
            is_scored = batch.targets != IGNORED
            features, _ = self.trunk(batch.inputs, only=self.active)
            sums["active_expert_loss"] = self.score(features[is_scored], batch.targets[is_scored], unigram)["loss"]
        return sums

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """The main loss is the one with all experts, because only it is comparable when the active expert changes."""
        metrics = super().evaluation_metrics(sums)
        if "active_expert_loss" in sums:
            metrics["active_expert_loss"] = float(sums["active_expert_loss"] / sums["targets"])
        return metrics
