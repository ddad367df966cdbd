"""Multi-head latent attention (MLA), the attention layer of the `moe` family, with YaRN for long sequences.

The keys and values of all heads are expanded from one small latent vector per token. Each query and key has two parts:
one without position information (NoPE), and one with rotary positions (RoPE). All heads share the key's RoPE part, so
the KV cache holds only that part and the latent.

Sources: DeepSeek-AI, "DeepSeek-V2" (2024), for MLA; Peng et al., "YaRN: Efficient Context Window Extension of Large
Language Models" (2023).

Shapes:
    x        [batch, length, width]
    latent   [batch, length, kv_rank]
    q, k     [batch, length, heads, nope_size + rope_size]
    v        [batch, length, heads, value_size]
"""

import math

import torch
from torch import Tensor, nn

from raylm.models.documents import Documents
from raylm.models.layers import RMSNorm, append_to_cache, attend
from raylm.models.structures import LayerCache
from raylm.ops.rotary import apply_rotary, rotary_frequencies
from raylm.ops.value_padding import pad_values
from raylm.settings.families import MoESettings

YARN_SCALE_COEFFICIENT = 0.1  # The YaRN paper scales queries and keys by 1 + 0.1·ln(factor).
YARN_MIN_RAMP_WIDTH = 0.001  # Stands in for a ramp of width 0, as in DeepSeek-V3's code.


def uses_yarn(settings: MoESettings, seq_len: int) -> bool:
    """YaRN applies, at every position, if the training sequences are longer than `model.yarn_seq_len`."""
    return seq_len > settings.yarn_seq_len


def yarn_frequencies(settings: MoESettings, seq_len: int) -> tuple[float, ...]:
    """Return the rotary frequencies, stretched by YaRN if it applies.

    YaRN leaves the fast frequencies alone, divides the slow ones by `yarn_factor`, and ramps linearly in between.
    """
    size = settings.rotary_head_size
    frequencies = rotary_frequencies(size, settings.rope_base)
    if not uses_yarn(settings, seq_len):
        return frequencies

    def pair_that_makes(rotations: float) -> float:
        """Return the index of the pair that rotates this many times over `yarn_seq_len` positions."""
        return size * math.log(settings.yarn_seq_len / (2 * math.pi * rotations)) / (2 * math.log(settings.rope_base))

    ramp_start = max(0, math.floor(pair_that_makes(settings.yarn_beta_fast)))
    ramp_end = min(size - 1, math.ceil(pair_that_makes(settings.yarn_beta_slow)))
    ramp_width = (ramp_end - ramp_start) or YARN_MIN_RAMP_WIDTH

    stretched = []
    for pair, frequency in enumerate(frequencies):
        ramp = min(1.0, max(0.0, (pair - ramp_start) / ramp_width))
        stretched.append(frequency * (1 - ramp + ramp / settings.yarn_factor))
    return tuple(stretched)


class LatentAttention(nn.Module):
    def __init__(self, settings: MoESettings, seq_len: int) -> None:
        super().__init__()
        self.rank = settings.kv_rank
        self.nope_size = settings.plain_head_size
        self.rope_size = settings.rotary_head_size
        self.value_size = settings.value_head_size
        qk_size = self.nope_size + self.rope_size

        self.pads_values = True  # `MoE.trunk` sets this for the device, since compiled code cannot.
        self.scale = qk_size**-0.5
        if uses_yarn(settings, seq_len):
            self.scale *= (1 + YARN_SCALE_COEFFICIENT * settings.yarn_mscale * math.log(settings.yarn_factor)) ** 2

        # With a `q_rank`, the queries go through a latent of their own.
        self.q_down = nn.Linear(settings.width, settings.q_rank, bias=False) if settings.q_rank else nn.Identity()
        self.q_norm = RMSNorm(settings.q_rank) if settings.q_rank else nn.Identity()
        self.q = nn.Linear(settings.q_rank or settings.width, settings.heads * qk_size, bias=False)
        self.kv_down = nn.Linear(settings.width, self.rank + self.rope_size, bias=False)
        self.kv_norm = RMSNorm(self.rank)
        self.kv_up = nn.Linear(self.rank, settings.heads * (self.nope_size + self.value_size), bias=False)
        self.out = nn.Linear(settings.heads * self.value_size, settings.width, bias=False)

        # Released names, which users' stored subclasses may read.
        self.plain = self.nope_size
        self.rotary = self.rope_size
        self.value = self.value_size

    def forward(
        self, x: Tensor, rotary: Tensor, layer_cache: LayerCache | None, documents: Documents | None = None
    ) -> Tensor:
        q = self.q(self.q_norm(self.q_down(x)))
        q_nope, q_rope = _split_heads(q, [self.nope_size, self.rope_size])

        latent, k_rope = self.kv_down(x).split([self.rank, self.rope_size], dim=-1)
        latent = append_to_cache(layer_cache, "latent", self.kv_norm(latent))
        k_rope = append_to_cache(layer_cache, "rotary_key", apply_rotary(k_rope[:, :, None], rotary))
        k_nope, v = _split_heads(self.kv_up(latent), [self.nope_size, self.value_size])

        heads = q_nope.shape[2]
        q = torch.cat([q_nope, apply_rotary(q_rope, rotary)], dim=-1)
        k = torch.cat([k_nope, k_rope.expand(-1, -1, heads, -1)], dim=-1)
        if self.pads_values:
            v = pad_values(v, q.shape[-1])

        bias = documents.attention_bias if documents else None
        attended = attend(q, k, v, scale=self.scale, bias=bias)[..., : self.value_size]
        return self.out(attended.flatten(2))


def _split_heads(x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """Split [..., heads × sum(sizes)] into one tensor [..., heads, size] for each size."""
    return x.unflatten(-1, (-1, sum(sizes))).split(sizes, dim=-1)
