"""RWKV-7: a recurrent network whose state is a small matrix for each head. Names follow the official checkpoints."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.family import Batch, Cache, Family, Group, Outcome, State
from raylm.models.layers import advance
from raylm.ops import full_precision, wide
from raylm.ops.cross_entropy import head_loss
from raylm.ops.squared_relu import squared_relu
from raylm.ops.wkv import wkv
from raylm.settings.families import RWKV7Settings
from raylm.vocabulary import Vocabulary


def ranks(settings: RWKV7Settings) -> dict[str, int]:
    """The low ranks of the decay, the write rate, the value mix and the gate."""

    def rounded(size: float) -> int:
        return max(32, 32 * round(size / 32))

    root = math.sqrt(settings.width)
    return {
        "w": settings.decay_rank or rounded(1.8 * root),
        "a": settings.rate_rank or rounded(1.8 * root),
        "v": settings.value_rank or rounded(1.3 * root),
        "g": settings.gate_rank or rounded(0.6 * settings.width**0.8),
    }


def _per_channel(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.float().view(1, 1, -1))


def _linear(inputs: int, outputs: int, bound: float) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.uniform_(linear.weight, -bound, bound)
    return linear


def _low_rank(width: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    up = nn.init.orthogonal_(torch.empty(rank, width), gain=0.1 * max(1.0, math.sqrt(rank / width)))
    return nn.Parameter(torch.zeros(width, rank)), nn.Parameter(up)


def _towards_previous(x: Tensor, memory: State | None, name: str) -> Tensor:
    """xₜ₋₁ − xₜ. Before the first position stands zero, or what the memory holds."""
    before = memory[name] if memory and name in memory else torch.zeros_like(x[:, :1])
    if memory is not None:
        memory[name] = x[:, -1:].clone()
    return torch.cat([before, x[:, :-1]], 1) - x


class TimeMix(nn.Module):
    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        width, rank, self.size = settings.width, ranks(settings), settings.head_size
        channel = torch.arange(width, dtype=torch.float64)
        z, depth, shallowness = channel / width, layer / max(1, settings.layers - 1), 1 - layer / settings.layers
        self.x_r = _per_channel(1 - z ** (0.2 * shallowness))
        self.x_w = _per_channel(1 - z ** (0.9 * shallowness))
        self.x_k = _per_channel(1 - z ** (0.9 * shallowness) - 0.4 * depth)
        self.x_v = _per_channel(1 - z ** (0.4 * shallowness) - 0.6 * depth)
        self.x_a = _per_channel(1 - z ** (0.9 * shallowness))
        self.x_g = _per_channel(1 - z ** (0.2 * shallowness))
        self.w0 = _per_channel(-6.5 + 5 * (channel / max(1, width - 1)) ** (0.85 + math.sqrt(depth)))
        self.w1, self.w2 = _low_rank(width, rank["w"])
        self.a0 = _per_channel(torch.zeros(width))
        self.a1, self.a2 = _low_rank(width, rank["a"])
        if layer:  # The first block's values are what the others mix in, so it has no mix of its own.
            self.v0 = _per_channel(torch.ones(width))
            self.v1, self.v2 = _low_rank(width, rank["v"])
        self.g1, self.g2 = _low_rank(width, rank["g"])
        self.k_k, self.k_a = _per_channel(torch.full((width,), 0.85)), _per_channel(torch.ones(width))
        self.r_k = nn.Parameter(torch.zeros(width // self.size, self.size))
        self.receptance = _linear(width, width, 0.5 / math.sqrt(width))
        self.key = _linear(width, width, 0.05 / math.sqrt(width))
        self.value = _linear(width, width, 0.5 / math.sqrt(width))
        self.output = _linear(width, width, 0.0)
        self.ln_x = nn.GroupNorm(width // self.size, width, eps=6.4e-4)

    def forward(self, x: Tensor, first_v: Tensor | None, memory: State | None) -> tuple[Tensor, Tensor]:
        shift = _towards_previous(x, memory, "time_input")
        x_r, x_w, x_k, x_v, x_a, x_g = (
            torch.addcmul(x, shift, mix) for mix in (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        )
        r, k, v = wide(self.receptance(x_r)), wide(self.key(x_k)), wide(self.value(x_v))
        log_decay = -math.exp(-0.5) * torch.sigmoid(self.w0 + torch.tanh(x_w @ self.w1) @ self.w2)
        rate = torch.sigmoid(self.a0 + x_a @ self.a1 @ self.a2)
        gate = torch.sigmoid(x_g @ self.g1) @ self.g2
        if first_v is None:
            first_v = v
        else:
            v = torch.addcmul(v, first_v - v, torch.sigmoid(self.v0 + x_v @ self.v1 @ self.v2))
        removed, k = k * self.k_k, k * torch.addcmul(1 - self.k_a, rate, self.k_a)
        r, log_decay, k, v, removed, rate = (
            t.unflatten(-1, (-1, self.size)) for t in (r, log_decay, k, v, removed, rate)
        )
        removed = removed * (removed * removed).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()
        with full_precision(x):
            y, state = wkv(r, log_decay, k, v, -removed, removed * rate, memory.get("wkv") if memory else None)
        if memory is not None:
            memory["wkv"] = state
        # The group norm, by the layer norm's faster kernel.
        y = F.layer_norm(y, (self.size,), eps=self.ln_x.eps)
        y = torch.addcmul(self.ln_x.bias.view_as(self.r_k), y, self.ln_x.weight.view_as(self.r_k))
        y = torch.addcmul(y, v, (r * k * self.r_k).sum(-1, keepdim=True))
        return self.output(y.flatten(2) * gate), first_v


class ChannelMix(nn.Module):
    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        width = settings.width
        z = torch.arange(width, dtype=torch.float64) / width
        self.x_k = _per_channel(1 - z ** ((1 - layer / settings.layers) ** 4))
        self.key, self.value = _linear(width, 4 * width, 0.5 / math.sqrt(width)), _linear(4 * width, width, 0.0)

    def forward(self, x: Tensor, memory: State | None) -> Tensor:
        mixed = torch.addcmul(x, _towards_previous(x, memory, "channel_input"), self.x_k)
        return self.value(squared_relu(self.key(mixed)))


class Block(nn.Module):
    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        self.ln1, self.att = nn.LayerNorm(settings.width), TimeMix(settings, layer)
        self.ln2, self.ffn = nn.LayerNorm(settings.width), ChannelMix(settings, layer)

    def forward(self, x: Tensor, first_v: Tensor | None, memory: State | None) -> tuple[Tensor, Tensor]:
        y, first_v = self.att(self.ln1(x), first_v, memory)
        x = x + y
        return x + self.ffn(self.ln2(x), memory), first_v


class RWKV7(Family):
    settings: RWKV7Settings

    def __init__(self, settings: RWKV7Settings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.context = None
        self.emb, self.ln_in = nn.Embedding(vocabulary.size, settings.width), nn.LayerNorm(settings.width)
        self.blocks = nn.ModuleList(Block(settings, layer) for layer in range(settings.layers))
        self.ln_out, self.head = nn.LayerNorm(settings.width), nn.Linear(settings.width, vocabulary.size, bias=False)

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        advance(cache, ids.shape[1], self.context)
        x, first_v = self.ln_in(self.emb(ids)), None
        for index, block in enumerate(self.blocks):
            x, first_v = self.run(block, x, first_v, cache.layers[index] if cache else None)
        return self.ln_out(x)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def objective(self, batch: Batch, state: State) -> Outcome:
        penalty = self.settings.logit_penalty
        objective, loss = head_loss(self.features(batch.inputs), self.head.weight, batch.targets, penalty=penalty)
        return Outcome(objective, {"loss": loss}, state)

    def parameter_groups(self) -> list[Group]:
        """As in the official recipe, any weight decay is for the large matrices only."""
        large = [module.weight for module in self.modules() if isinstance(module, nn.Linear | nn.Embedding)]
        taken = set(large)
        rest = [parameter for parameter in self.parameters() if parameter not in taken]
        return [Group("decayed", large), Group("undecayed", rest, decay_scale=0.0)]  # type: ignore[arg-type]

    def flops_per_token(self) -> float:
        """The recurrence counts as its plain form: four products of a vector with the state."""
        low_rank = sum(p.numel() for name, p in self.named_parameters() if p.ndim == 2 and name[-1] in "12")
        recurrence = self.settings.layers * 4 * self.settings.width * self.settings.head_size
        return super().flops_per_token() + 6.0 * (low_rank + recurrence)
