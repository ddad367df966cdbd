"""The `rwkv7` family: a recurrent network whose state is one small matrix for each head.

Each block has a time mix, which takes the place of attention, and a channel mix, which is its MLP. Both start with a
token shift: a learned blend, per channel, of each position's input with that of the position before. `raylm.ops.wkv`
has the recurrence. Decoding takes constant memory, so the context has no limit.

Source: Peng et al., "RWKV-7 'Goose' with Expressive Dynamic State Evolution" (2025). The forward pass is the same
function as in the official code, BlinkDL/RWKV-LM. The initial values and the default low ranks are those of the speech
model that this family reproduces, called "the original" below; the official recipe has newer ones.

Parameter names follow the official checkpoints, and use these letters:
    r   receptance (the query)    k   key      a   write rate (the paper's "in-context learning rate")
    w   decay                     v   value    g   output gate
`x_r` is the token shift for r, and so on. `w0` is a bias, and `w1` and `w2` are the factors of a low-rank matrix.

Shapes, where width = heads × head_size:
    ids                     [batch, length]
    starts                  [batch, length], where documents start if they are masked; see `raylm.models.documents`
    x                       [batch, length, width]
    per-channel parameters  [1, 1, width]
    low-rank factors        [width, rank] and [rank, width]
    the recurrence's state  [batch, heads, head_size, head_size]
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.models.documents import document_starts, zero_at_starts
from raylm.models.family import TRAINING_FLOPS_PER_MULTIPLY_ADD, Family
from raylm.models.layers import advance_cache
from raylm.models.structures import Batch, Cache, Group, LayerCache, Outcome, State
from raylm.ops import matmul_dtype, upcast
from raylm.ops.cross_entropy import head_loss
from raylm.ops.squared_relu import squared_relu
from raylm.ops.wkv import MIN_LOG_DECAY, STATE_PRODUCTS, wkv
from raylm.settings.families import RWKV7Settings
from raylm.vocabulary import Vocabulary

# Constants of the architecture, as in the official code.
GROUP_NORM_EPS = 6.4e-4  # It is the same for every head size.
MIN_SQUARED_KEY_NORM = 1e-24  # The square of the epsilon in `F.normalize`.
MLP_EXPANSION = 4
LOW_RANK_PARAMETERS = ("w1", "w2", "a1", "a2", "v1", "v2", "g1", "g2")

# The original's low ranks grow with the width, and are rounded to a multiple of 32. By default, each rank is its
# factor times √width, except the gate's, which is its factor times width ** GATE_RANK_EXPONENT.
RANK_MULTIPLE = 32
DECAY_RANK_FACTOR = 1.8
WRITE_RATE_RANK_FACTOR = 1.8
VALUE_RANK_FACTOR = 1.3
GATE_RANK_FACTOR = 0.6
GATE_RANK_EXPONENT = 0.8

# The original's initial values. A token shift's weight for the previous token starts as
#     1 − (channel / width) ** (exponent · shallowness) − drop · depth,
# so low channels and early layers take the most from that token. These are the pairs (exponent, drop).
TIME_SHIFT_CURVES = {
    "r": (0.2, 0.0),
    "w": (0.9, 0.0),
    "k": (0.9, 0.4),
    "v": (0.4, 0.6),
    "a": (0.9, 0.0),
    "g": (0.2, 0.0),
}
CHANNEL_SHIFT_EXPONENT = 4  # The channel mix's token shift has the exponent shallowness ** 4.
# The decay's bias rises from −6.5 to −1.5 across the channels, so the first channels remember for longest.
DECAY_BIAS_START = -6.5
DECAY_BIAS_SPAN = 5
DECAY_BIAS_EXPONENT = 0.85  # Plus √depth.
REMOVAL_KEY_SCALE = 0.85
LOW_RANK_GAIN = 0.1  # Of the orthogonal second factor. The first factor starts at zero.
# Projections start uniform within ± bound / √width. Those into the residual stream start at zero.
PROJECTION_BOUND = 0.5
KEY_PROJECTION_BOUND = 0.05


def low_ranks(settings: RWKV7Settings) -> dict[str, int]:
    """Return the ranks for the decay (w), the write rate (a), the value residual (v) and the gate (g)."""

    def rounded(rank: float) -> int:
        return max(RANK_MULTIPLE, RANK_MULTIPLE * round(rank / RANK_MULTIPLE))

    sqrt_width = math.sqrt(settings.width)
    return {
        "w": settings.decay_rank or rounded(DECAY_RANK_FACTOR * sqrt_width),
        "a": settings.rate_rank or rounded(WRITE_RATE_RANK_FACTOR * sqrt_width),
        "v": settings.value_rank or rounded(VALUE_RANK_FACTOR * sqrt_width),
        "g": settings.gate_rank or rounded(GATE_RANK_FACTOR * settings.width**GATE_RANK_EXPONENT),
    }


def _per_channel(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.float().view(1, 1, -1))


def _token_shift_weights(width: int, exponent: float, drop: float = 0.0) -> nn.Parameter:
    channel_fraction = torch.arange(width, dtype=torch.float64) / width
    return _per_channel(1 - channel_fraction**exponent - drop)


def _decay_bias(width: int, depth: float) -> nn.Parameter:
    ramp = torch.arange(width, dtype=torch.float64) / max(1, width - 1)
    return _per_channel(DECAY_BIAS_START + DECAY_BIAS_SPAN * ramp ** (DECAY_BIAS_EXPONENT + math.sqrt(depth)))


def _uniform_linear(inputs: int, outputs: int, bound: float) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.uniform_(linear.weight, -bound, bound)
    return linear


def _low_rank_factors(width: int, rank: int) -> tuple[nn.Parameter, nn.Parameter]:
    gain = LOW_RANK_GAIN * max(1.0, math.sqrt(rank / width))
    down = torch.zeros(width, rank)
    up = nn.init.orthogonal_(torch.empty(rank, width), gain=gain)
    return nn.Parameter(down), nn.Parameter(up)


def _previous_minus_current(x: Tensor, layer_cache: LayerCache | None, name: str, starts: Tensor | None) -> Tensor:
    """Return xₜ₋₁ − xₜ for the token shift, and cache the last position of x under `name`.

    The position before the first one is taken from the cache, and is zero if the cache does not have it. It is
    also zero before a masked document.
    """
    before_first = torch.zeros_like(x[:, :1])
    if layer_cache is not None:
        before_first = layer_cache.get(name, before_first)
        layer_cache[name] = x[:, -1:].clone()  # A view would keep all of x in memory.
    return zero_at_starts(torch.cat([before_first, x[:, :-1]], dim=1), starts) - x


class Projections(NamedTuple):
    """What a time mix computes before its recurrence. The first six are the arguments of `wkv`."""

    r: Tensor
    log_decay: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    bonus: Tensor  # [batch, length, heads, 1]: how much of the current token's value bypasses the state.
    gate: Tensor  # [batch, length, width]


@torch.compiler.disable
def _run_recurrence(inputs: Projections, layer_cache: LayerCache | None, starts: Tensor | None) -> Tensor:
    state = layer_cache.get("wkv") if layer_cache else None
    y, state = wkv(inputs.r, inputs.log_decay, inputs.k, inputs.v, inputs.a, inputs.b, state, starts)
    if layer_cache is not None:
        layer_cache["wkv"] = state
    return y


class TimeMix(nn.Module):
    """The recurrent layer, which moves information between positions."""

    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        self.size = settings.head_size
        width = settings.width
        heads = width // settings.head_size
        rank = low_ranks(settings)
        depth = layer / max(1, settings.layers - 1)  # From 0 in the first layer to 1 in the last.
        shallowness = 1 - layer / settings.layers  # From 1 in the first layer to almost 0 in the last.

        def token_shift(letter: str) -> nn.Parameter:
            exponent, drop = TIME_SHIFT_CURVES[letter]
            return _token_shift_weights(width, exponent * shallowness, drop * depth)

        self.x_r = token_shift("r")
        self.x_w = token_shift("w")
        self.x_k = token_shift("k")
        self.x_v = token_shift("v")
        self.x_a = token_shift("a")
        self.x_g = token_shift("g")

        self.w0 = _decay_bias(width, depth)
        self.w1, self.w2 = _low_rank_factors(width, rank["w"])
        self.a0 = _per_channel(torch.zeros(width))
        self.a1, self.a2 = _low_rank_factors(width, rank["a"])
        if layer > 0:  # The later layers blend in the first layer's values, so the first has nothing to blend in.
            self.v0 = _per_channel(torch.ones(width))
            self.v1, self.v2 = _low_rank_factors(width, rank["v"])
        self.g1, self.g2 = _low_rank_factors(width, rank["g"])

        self.k_k = _per_channel(torch.full((width,), REMOVAL_KEY_SCALE))  # Scales the key into the removal key.
        self.k_a = _per_channel(torch.ones(width))  # How strongly the write rate scales the key.
        self.r_k = nn.Parameter(torch.zeros(heads, settings.head_size))  # Weights the current token's bonus.

        self.receptance = _uniform_linear(width, width, bound=PROJECTION_BOUND / math.sqrt(width))
        self.key = _uniform_linear(width, width, bound=KEY_PROJECTION_BOUND / math.sqrt(width))
        self.value = _uniform_linear(width, width, bound=PROJECTION_BOUND / math.sqrt(width))
        self.output = _uniform_linear(width, width, bound=0.0)
        self.ln_x = nn.GroupNorm(heads, width, eps=GROUP_NORM_EPS)

    def forward(
        self, x: Tensor, first_v: Tensor | None, layer_cache: LayerCache | None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the first layer's values. In the first layer itself, `first_v` is None."""
        projections, first_v = self.project(x, first_v, layer_cache, starts)
        return self.read_out(_run_recurrence(projections, layer_cache, starts), projections), first_v

    def project(
        self, x: Tensor, first_v: Tensor | None, layer_cache: LayerCache | None, starts: Tensor | None = None
    ) -> tuple[Projections, Tensor]:
        """The part before the recurrence. It also returns the first layer's values."""
        shift = _previous_minus_current(x, layer_cache, "time_input", starts)
        x_r = torch.addcmul(x, shift, self.x_r)
        x_w = torch.addcmul(x, shift, self.x_w)
        x_k = torch.addcmul(x, shift, self.x_k)
        x_v = torch.addcmul(x, shift, self.x_v)
        x_a = torch.addcmul(x, shift, self.x_a)
        x_g = torch.addcmul(x, shift, self.x_g)

        r = self.receptance(x_r)
        k = self.key(x_k)
        v = upcast(self.value(x_v))
        log_decay = MIN_LOG_DECAY * torch.sigmoid(self.w0 + torch.tanh(x_w @ self.w1) @ self.w2)
        write_rate = torch.sigmoid(self.a0 + x_a @ self.a1 @ self.a2)
        gate = torch.sigmoid(x_g @ self.g1) @ self.g2

        if first_v is None:
            first_v = v
        else:
            first_v_fraction = torch.sigmoid(self.v0 + x_v @ self.v1 @ self.v2)
            v = torch.addcmul(v, first_v - v, first_v_fraction)

        # The state forgets what it holds under the removal key, and then stores v under k.
        removal_key = k * self.k_k
        k = k * torch.addcmul(1 - self.k_a, write_rate, self.k_a)
        r, log_decay, k, v, removal_key, write_rate = (
            tensor.unflatten(-1, (-1, self.size)) for tensor in (r, log_decay, k, v, removal_key, write_rate)
        )
        squared_norm = (removal_key * removal_key).sum(-1, keepdim=True)
        removal_key = removal_key * squared_norm.clamp(min=MIN_SQUARED_KEY_NORM).rsqrt()

        bonus = (r * k * self.r_k).sum(-1, keepdim=True)

        # Under autocast the recurrence takes its vectors in half precision, as the official kernel does. They are cast
        # here, where the compiler can fuse the cast. Errors in the decay add up over time, so it is not cast.
        dtype = matmul_dtype(x)
        r, k, v, a, b = (tensor.to(dtype) for tensor in (r, k, v, -removal_key, removal_key * write_rate))
        return Projections(r, log_decay, k, v, a, b, bonus, gate), first_v

    def read_out(self, y: Tensor, projections: Projections) -> Tensor:
        """The part after the recurrence, whose output is y."""
        y = self._normalise_heads(upcast(y))
        y = torch.addcmul(y, projections.v, projections.bonus)
        return self.output(y.flatten(2) * projections.gate)

    def _normalise_heads(self, y: Tensor) -> Tensor:
        """Apply the group norm `ln_x` to y [batch, length, heads, head_size], with the faster layer norm kernel."""
        y = F.layer_norm(y, (self.size,), eps=self.ln_x.eps)
        bias = self.ln_x.bias.view(-1, self.size)
        weight = self.ln_x.weight.view(-1, self.size)
        return torch.addcmul(bias, y, weight)


class ChannelMix(nn.Module):
    """A squared-ReLU MLP on the token-shifted input."""

    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        width = settings.width
        shallowness = 1 - layer / settings.layers
        self.x_k = _token_shift_weights(width, exponent=shallowness**CHANNEL_SHIFT_EXPONENT)
        self.key = _uniform_linear(width, MLP_EXPANSION * width, bound=PROJECTION_BOUND / math.sqrt(width))
        self.value = _uniform_linear(MLP_EXPANSION * width, width, bound=0.0)

    def forward(self, x: Tensor, layer_cache: LayerCache | None, starts: Tensor | None = None) -> Tensor:
        shift = _previous_minus_current(x, layer_cache, "channel_input", starts)
        x_k = torch.addcmul(x, shift, self.x_k)
        return self.value(squared_relu(self.key(x_k)))


class Block(nn.Module):
    def __init__(self, settings: RWKV7Settings, layer: int) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(settings.width)
        self.att = TimeMix(settings, layer)
        self.ln2 = nn.LayerNorm(settings.width)
        self.ffn = ChannelMix(settings, layer)

    def forward(
        self, x: Tensor, first_v: Tensor | None, layer_cache: LayerCache | None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        masking = [] if starts is None else [starts]  # A user's subclass of either mix may not take it.
        # The recurrence is not compiled, and a graph break cuts every function that is running when it happens. Calling
        # the time mix's parts from here leaves just one graph before the recurrence and one after it.
        projections, first_v = self.att.project(self.ln1(x), first_v, layer_cache, *masking)
        y = _run_recurrence(projections, layer_cache, starts)
        x = x + self.att.read_out(y, projections)
        x = x + self.ffn(self.ln2(x), layer_cache, *masking)
        return x, first_v


class RWKV7(Family):
    settings: RWKV7Settings

    def __init__(self, settings: RWKV7Settings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        self.context = None
        padded_vocab_size = max(vocabulary.size, settings.embedding_rows or 0)
        self.emb = nn.Embedding(padded_vocab_size, settings.width)
        self.ln_in = nn.LayerNorm(settings.width)
        self.blocks = nn.ModuleList(Block(settings, layer) for layer in range(settings.layers))
        self.ln_out = nn.LayerNorm(settings.width)
        # The original keeps a text's ids in a table of their own. Here they are the last rows of the one table, which
        # is the same function. As there, the head has no output for them.
        outputs = vocabulary.scored_size if vocabulary.prompt_only else padded_vocab_size
        self.head = nn.Linear(settings.width, outputs, bias=False)

    def features(self, ids: Tensor, cache: Cache | None = None) -> Tensor:
        advance_cache(cache, ids.shape[1], self.context)
        x = self.ln_in(self.emb(ids))
        # A user's subclass of the block may not take this argument.
        masking = [document_starts(ids, self.vocabulary.end_id)] if self.settings.mask_documents else []
        first_v = None
        for index, block in enumerate(self.blocks):
            layer_cache = cache.layers[index] if cache else None
            x, first_v = self.run(block, x, first_v, layer_cache, *masking)
        return self.ln_out(x)

    def logits(self, features: Tensor) -> Tensor:
        return self.head(features)

    def objective(self, batch: Batch, state: State) -> Outcome:
        """The objective includes the penalty on the largest logit, and the logged loss does not."""
        features = self.features(batch.inputs)
        objective, loss = head_loss(
            features,
            self.head.weight,
            batch.targets,
            penalty=self.settings.logit_penalty,
            compile=self.compiled is not None,
        )
        return Outcome(objective, {"loss": loss}, state)

    def parameter_groups(self) -> list[Group]:
        """As in the official recipe, weight decay applies only to the projections, the embedding and the head."""
        decayed = [module.weight for module in self.modules() if isinstance(module, nn.Linear | nn.Embedding)]
        grouped = set(decayed)
        undecayed = [parameter for parameter in self.parameters() if parameter not in grouped]
        return [Group("decayed", decayed), Group("undecayed", undecayed, decay_scale=0.0)]  # type: ignore[arg-type]

    def flops_per_token(self) -> float:
        """Count the recurrence as its plain twin computes it: four products of a vector with each head's state."""
        low_rank = sum(
            parameter.numel()
            for name, parameter in self.named_parameters()
            if name.rpartition(".")[2] in LOW_RANK_PARAMETERS
        )
        recurrence = self.settings.layers * STATE_PRODUCTS * self.settings.width * self.settings.head_size
        return super().flops_per_token() + TRAINING_FLOPS_PER_MULTIPLY_ADD * (low_rank + recurrence)


# A released name, which users' stored families may import.
ranks = low_ranks
