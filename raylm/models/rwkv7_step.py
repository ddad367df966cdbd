"""A fast path for decoding with a small `rwkv7` on a CPU. Its plain twin is `RWKV7.features`, whose names it uses.

One token takes about a hundred operations in each block, on vectors so short that nearly all the time goes into
starting them. NumPy starts one several times faster than torch does. It uses the same weights and the same cache.
"""

from functools import partial

import numpy as np
import torch
from scipy.special import expit as sigmoid
from torch import Tensor, nn

from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.models.generation import Features
from raylm.models.rwkv7 import GROUP_NORM_EPS, MIN_SQUARED_KEY_NORM, RWKV7
from raylm.models.structures import Cache, LayerCache
from raylm.ops import full_precision, matmul_dtype
from raylm.ops.dispatch import use_fast_path
from raylm.ops.trials import TOLERANCES, Trial, TrialSetup
from raylm.ops.wkv import MIN_LOG_DECAY
from raylm.settings.families import RWKV7Settings
from raylm.vocabulary import Vocabulary

MAX_WIDTH = 256  # In a wider model, the matrix products take most of the time.
LAYER_NORM_EPS = 1e-5  # The default of `nn.LayerNorm`.
TRIAL_WEIGHT_NOISE = 0.1  # Many weights start at zero, which would hide a mistake.

Weights = dict[str, np.ndarray]


def fastest_features(model: Family) -> Features:
    """Return `model.features`, or a faster function with the same result. The model must not be sharded."""
    if type(model) is not RWKV7 or model.settings.width > MAX_WIDTH or model.settings.mask_documents:
        return model.features
    if matmul_dtype(model.emb.weight) != torch.float32 or not use_fast_path("rwkv7_step", model.emb.weight):
        return model.features
    return _Stepper(model)


class _Stepper:
    def __init__(self, model: RWKV7) -> None:
        self._model = model
        self._weights = _arrays(model)
        self._blocks = [_arrays(block) for block in model.blocks]

    def __call__(self, ids: Tensor, cache: Cache) -> Tensor:
        if ids.shape[1] > 1 or not cache.length:
            return self._model.features(ids, cache)
        cache.length += 1

        x = _layer_norm(self._weights["emb.weight"][ids.numpy()[:, 0]], self._weights, "ln_in")  # [batch, width]
        first_v = None
        for index, weights in enumerate(self._blocks):
            mixed, first_v = _time_mix(_layer_norm(x, weights, "ln1"), first_v, weights, cache.layers[index])
            x = x + mixed
            x = x + _channel_mix(_layer_norm(x, weights, "ln2"), weights, cache.layers[index])
        return torch.from_numpy(_layer_norm(x, self._weights, "ln_out")[:, None])


def _arrays(module: nn.Module) -> Weights:
    """Views of the parameters. Those of shape [1, 1, width] become vectors."""
    arrays = {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}
    return {name: array[0, 0] if array.ndim == 3 else array for name, array in arrays.items()}


def _sum(x: np.ndarray) -> np.ndarray:
    return np.add.reduce(x, axis=-1, keepdims=True)


def _standardised(x: np.ndarray, eps: float) -> np.ndarray:
    centred = x - _sum(x) / x.shape[-1]
    return centred / np.sqrt(_sum(centred * centred) / x.shape[-1] + eps)


def _layer_norm(x: np.ndarray, weights: Weights, name: str) -> np.ndarray:
    return _standardised(x, LAYER_NORM_EPS) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _previous_minus_current(x: np.ndarray, layer_cache: LayerCache, name: str) -> np.ndarray:
    previous = layer_cache[name].numpy()[:, 0]
    layer_cache[name] = torch.from_numpy(x[:, None])
    return previous - x


def _time_mix(
    x: np.ndarray, first_v: np.ndarray | None, weights: Weights, layer_cache: LayerCache
) -> tuple[np.ndarray, np.ndarray]:
    shift = _previous_minus_current(x, layer_cache, "time_input")
    x_r, x_w, x_k, x_v, x_a, x_g = (x + shift * weights[f"att.x_{letter}"] for letter in "rwkvag")

    r = x_r @ weights["att.receptance.weight"].T
    k = x_k @ weights["att.key.weight"].T
    v = x_v @ weights["att.value.weight"].T
    decay = np.exp(MIN_LOG_DECAY * sigmoid(weights["att.w0"] + np.tanh(x_w @ weights["att.w1"]) @ weights["att.w2"]))
    write_rate = sigmoid(weights["att.a0"] + x_a @ weights["att.a1"] @ weights["att.a2"])
    gate = sigmoid(x_g @ weights["att.g1"]) @ weights["att.g2"]
    if first_v is None:
        first_v = v
    else:
        v = v + (first_v - v) * sigmoid(weights["att.v0"] + x_v @ weights["att.v1"] @ weights["att.v2"])

    removal_key = k * weights["att.k_k"]
    k = k * (1 + (write_rate - 1) * weights["att.k_a"])
    heads, head_size = weights["att.r_k"].shape
    r, decay, k, v, removal_key, write_rate = (
        vector.reshape(-1, heads, 1, head_size) for vector in (r, decay, k, v, removal_key, write_rate)
    )
    removal_key = removal_key / np.sqrt(np.maximum(_sum(removal_key * removal_key), MIN_SQUARED_KEY_NORM))

    state = layer_cache["wkv"].numpy()
    removed = (state @ removal_key.swapaxes(-1, -2)) * (removal_key * write_rate)
    state = state * decay - removed + v.swapaxes(-1, -2) * k
    layer_cache["wkv"] = torch.from_numpy(state)

    y = _standardised(r @ state.swapaxes(-1, -2), GROUP_NORM_EPS).reshape(x.shape)
    bonus = (v * _sum(r * k * weights["att.r_k"][:, None])).reshape(x.shape)
    y = y * weights["att.ln_x.weight"] + weights["att.ln_x.bias"] + bonus
    return (y * gate) @ weights["att.output.weight"].T, first_v


def _channel_mix(x: np.ndarray, weights: Weights, layer_cache: LayerCache) -> np.ndarray:
    x_k = x + _previous_minus_current(x, layer_cache, "channel_input") * weights["ffn.x_k"]
    hidden = np.maximum(x_k @ weights["ffn.key.weight"].T, 0)
    return (hidden * hidden) @ weights["ffn.value.weight"].T


def trial(setup: TrialSetup) -> Trial:
    tokens, width = setup.size(small=(4, 64), cpu=(32, 128), gpu=(32, 128))
    vocabulary = Vocabulary(size=100, end_id=0)
    model = Blueprint(RWKV7Settings(width=width, layers=2), vocabulary, seq_len=tokens).build()
    assert isinstance(model, RWKV7)
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter.add_(setup.randn(*parameter.shape), alpha=TRIAL_WEIGHT_NOISE)

    def decode(features: Features, ids: Tensor) -> list[Tensor]:
        cache = Cache()
        with full_precision(ids):  # This path is for float32 only.
            return [features(token, cache) for token in ids.split(1, dim=1)]

    return Trial(
        fast=partial(decode, _Stepper(model)),
        twin=partial(decode, model.features),
        inputs=(setup.randint(0, vocabulary.size, 2, tokens),),
        shape=f"2 × {tokens} tokens, 2 blocks of {width}",
        tolerance=TOLERANCES[torch.float32],
        has_gradients=False,
    )
