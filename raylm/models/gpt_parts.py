"""`model.mixer` and `model.mlp`: a user's module in place of the attention or the MLP of every block of `gpt`.

The stock model is built first and its parts are then replaced, so all other weights start with the values that they
would have had. A part keeps the initial values that its own constructor gives it.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.models.gpt import GPT, mlp_width
from raylm.models.user_classes import load_class
from raylm.settings.families import PART_KEYS
from raylm.terminal import warn

PROBE_NOISE = 0.1
PROBE_TOLERANCE = 1e-5


class Part(nn.Module):
    """Holds a user's module, which maps [batch, length, width] to the same. `setting` names it in an error."""

    def __init__(self, net: nn.Module, setting: str) -> None:
        super().__init__()
        self.net = net
        self.setting = setting

    def forward(self, x: Tensor) -> Tensor:
        y = self.net(x)
        if not isinstance(y, Tensor) or y.shape != x.shape:
            returned = list(y.shape) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise UserError(
                f"{self.setting} must return one tensor with the shape of its input, {list(x.shape)}, "
                f"and returned {returned}."
            )
        return y


class Mixer(Part):
    """Takes the arguments of `gpt`'s attention, and passes on only the first."""

    dropout_seeds: Tensor | None = None  # Unused. With it, the other layers get the same masks as in the stock model.

    def forward(self, x: Tensor, *attention_arguments: Any) -> Tensor:
        return super().forward(x)


def replace_parts(model: Family, blueprint: Blueprint, seed: int) -> None:
    """Put the blueprint's parts into every block. Each has its own seed, so one does not change the other's weights."""
    for key in blueprint.part_sources:
        assert isinstance(model, GPT)
        for layer, block in enumerate(model.blocks):
            part_seed = np.random.SeedSequence([seed, PART_KEYS.index(key), layer]).generate_state(1)[0]
            torch.default_generator.manual_seed(int(part_seed))
            net = _build_part(model, blueprint, key, layer)
            setting = f"model.{key}={getattr(model.settings, key)}"
            if key == "mixer":
                block.attention = Mixer(net, setting)
            else:
                block.mlp = Part(net, setting)
        # A part has no cache, and even an MLP may look at earlier positions.
        model.uses_cache = False
        model.cache_is_batch_first = False


def _build_part(model: GPT, blueprint: Blueprint, key: str, layer: int) -> nn.Module:
    settings = model.settings
    reference = getattr(settings, key)
    part_class = load_class(key, reference, blueprint.part_sources[key])
    offered = {"layer": layer, "layers": settings.layers, "heads": settings.heads, "mlp_width": mlp_width(settings)}

    signature = inspect.signature(part_class)
    parameters = signature.parameters
    required = {name for name, parameter in parameters.items() if parameter.default is inspect.Parameter.empty}
    # A default is the part's own choice, which the settings of the layer that it replaces must not override.
    keywords = {name: value for name, value in offered.items() if name in required}
    if "seq_len" in parameters:
        keywords["seq_len"] = model.context
    positional = []
    if "width" in parameters:
        keywords["width"] = settings.width
    else:
        positional.append(settings.width)  # It may be called `dim` or `d_model`.

    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise UserError(
            f"model.{key}={reference}: {error}. Its constructor must take width, and may take seq_len, "
            f"{', '.join(offered)}. Give any other parameter a default."
        ) from None
    return part_class(*positional, **keywords)


def check_masking(blueprint: Blueprint) -> None:
    """Refuse `model.mask_documents` with a `model.mlp` that would carry one document into the next."""
    if "mlp" not in blueprint.part_sources:
        return
    outline = blueprint.build(device="meta")
    assert isinstance(outline, GPT)
    if not outline.settings.mask_documents:
        return

    setting = f"model.mlp={outline.settings.mlp}"
    layers = {0, outline.settings.layers - 1}
    try:
        with torch.random.fork_rng(devices=[]):
            parts = (Part(_build_part(outline, blueprint, "mlp", layer), setting) for layer in layers)
            mixes_positions = any(_mixes_positions(part, outline.settings.width, blueprint.seq_len) for part in parts)
    except UserError:
        raise
    except Exception as error:  # The part may need a GPU. If it has a bug, training will show that.
        first_line = str(error).partition("\n")[0]
        warn(
            f"{setting} could not be run on the CPU ({type(error).__name__}: {first_line}), so it was not tested. "
            "model.mask_documents holds only if it treats each position alone."
        )
        return
    if mixes_positions:
        raise UserError(
            f"model.mask_documents cannot hold with {setting}, which looks at other positions and is not told where "
            "documents start. Set model.mask_documents=false."
        )


@torch.no_grad()
def _mixes_positions(part: nn.Module, width: int, length: int) -> bool:
    for parameter in part.parameters():  # A weight that starts at zero would hide it.
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=PROBE_NOISE)
    x = torch.randn(1, length, width)
    is_kept = torch.arange(x.shape[1]) % 3 == 2
    before = part.eval()(x)
    after = part(torch.where(is_kept[:, None], x, torch.randn_like(x)))
    return bool(((after - before)[:, is_kept].abs() > PROBE_TOLERANCE * before.abs().max()).any())
