"""The `model` section of the settings, and the table of built-in families.

The settings live here, apart from the models, so that a mistake is reported without waiting for torch to import.

To add a built-in family:

1. Write its model, a subclass of `Family`, in a new file under `raylm/models/`.
2. Write its settings, a subclass of `ModelSettings`, in this file.
3. Add a row to `BUILT_IN_FAMILIES`, near the end of this file.

docs/architecture.md lists the recipes and tests that go with it. Exporting it to another library is optional, and
belongs in `raylm/convert/export.py`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import ConfigDict, Field, model_validator

from raylm.settings.section import Count, Fraction, Natural, NonNegative, Positive, Section, Share, Switch, suggestion

# How the stream of tokens is cut into training sequences. docs/data.md describes each layout.
SequenceLayout = Literal["windows", "pieces", "documents"]

DEFAULT_FAMILY = "gpt"


class ModelSettings(Section):
    """What the settings of all families have in common."""

    family: str
    """The name of a built-in family, each of which has a section below, or your own class as `file.py:Name` or
    `package.module:Name`."""

    # The keys that may change when training continues from existing weights. The others describe those weights.
    adjustable: ClassVar[frozenset[str]] = frozenset()
    unshardable_because: ClassVar[str | None] = None  # The reason why `train.parallel=fsdp` is refused, if it is.

    def continued(self, seq_len: int) -> Self:
        """Return the settings for continuing from weights that were trained on sequences of `seq_len`."""
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        """Return how this family wants the stream of tokens cut into sequences."""
        return "windows"

    def check_seq_len(self, seq_len: int) -> None:
        """Raise a ValueError if the model cannot take sequences of this length."""

    def depends_on_micro_batches(self) -> bool:
        """Return whether the way in which a batch is cut into micro-batches changes more than rounding."""
        return False


def _check_heads(width: int, heads: int, rotary: bool) -> None:
    if width % heads != 0:
        raise ValueError(f"model.width={width} is not divisible by model.heads={heads}. Change one of them.")
    head_size = width // heads
    if rotary and head_size % 2 != 0:
        raise ValueError(
            f"model.width={width} divided by model.heads={heads} is odd, and rotary embeddings need an even head size. "
            "Change one of them."
        )


class GPTSettings(ModelSettings):
    """A decoder-only Transformer."""

    family: str = "gpt"
    style: Literal["gpt2", "llama", "modern"] = "gpt2"
    """The kind of Transformer block; see [gpt](families/gpt.md)."""
    width: Count = 768
    """The size of the residual stream."""
    layers: Count = 12
    """The number of Transformer blocks."""
    heads: Count = 12
    """The number of attention heads."""
    kv_heads: Count | None = None
    """The number of key and value heads, for grouped-query attention. The default is `heads`."""
    mlp_width: Count | None = None
    """The MLP's hidden size. The default is 4 × width, or for `llama` 8/3 × width rounded up to a multiple of 256."""
    dropout: Fraction = 0.0
    """The dropout probability for the embeddings, the attention and, except in `llama`, the MLP's output."""
    bias: bool = False
    """Add biases to the attention's linear layers. In `gpt2`, add them to the MLPs and the norms too."""
    tied: bool | None = None
    """Tie the output matrix to the token embedding. By default they are tied, except in `modern`."""
    context: Count | None = None
    """The longest sequence that the model can take. The default is `data.seq_len`."""
    rope_base: Positive = 10000.0
    """The base of the rotary frequencies."""
    norm_eps: Positive = 1e-5
    """The ε of the normalization layers."""
    gelu: Literal["exact", "tanh"] = "exact"
    """The form of GELU in `gpt2`. OpenAI's published models use `tanh`."""
    logit_cap: Positive | None = None
    """Soft-cap the logits with tanh, so that they stay between minus and plus this value."""
    vocab_multiple: Count = 1
    """Pad the vocabulary to a multiple of this, which is faster on GPUs. The padding ids are never sampled."""
    value_embeddings: Switch = None
    """In the last block and every second one before it, add a token embedding of its own to the attention's values."""
    residual_weights: Switch = None
    """Before each block, rescale the residual stream and add the embeddings to it, with two learned weights."""
    token_shift: Switch = None
    """Add a learned fraction of the previous position to the input of each attention layer and each MLP."""
    bigram_rows: Count | None = None
    """Add an embedding of each pair of neighbouring tokens, from a hash table with this many rows."""

    adjustable = frozenset({"dropout"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_heads(self.width, self.heads, rotary=self.style != "gpt2")
        if self.kv_heads and self.heads % self.kv_heads != 0:
            raise ValueError(
                f"model.heads={self.heads} is not divisible by model.kv_heads={self.kv_heads}. Change one of them."
            )
        return self

    def continued(self, seq_len: int) -> Self:
        if self.style != "gpt2":
            return self
        # The learned position embedding keeps its size, whatever the new sequence length is.
        return self.model_copy(update={"context": self.context or seq_len})

    def check_seq_len(self, seq_len: int) -> None:
        if self.context and seq_len > self.context:
            raise ValueError(f"data.seq_len={seq_len} is more than the model's context of {self.context}. Lower it.")

    def depends_on_micro_batches(self) -> bool:
        return self.dropout > 0  # Each micro-batch draws its own dropout masks.


class MoESettings(ModelSettings):
    """A mixture-of-experts Transformer with multi-head latent attention."""

    family: str = "moe"
    width: Count = 1024
    """The size of the residual stream."""
    layers: Count = 20
    """The number of Transformer blocks."""
    dense_layers: Natural = 3
    """The number of blocks at the start that have one dense MLP instead of experts."""
    heads: Count = 12
    """The number of attention heads."""
    mlp_width: Count = 4096
    """The hidden size of a dense block's MLP."""
    experts: Count = 6
    """The number of routed experts in a block."""
    experts_per_token: Count = 2
    """The number of routed experts that each token is sent to."""
    shared_experts: Natural = 1
    """The number of shared experts, which every token is sent to."""
    expert_width: Count = 1024
    """The hidden size of one expert."""
    route_scale: Positive = 1.0
    """A token's expert weights are scaled so that they sum to this."""
    router_bias: Literal["select", "logit", "none"] = "select"
    """How the router's bias is applied and learned; see [moe](families/moe.md)."""
    balance: Literal["normalized", "raw"] = "normalized"
    """The form of the load-balancing loss. `raw` is the original's, which the router can lower just by shrinking all
    its scores."""
    balance_weight: NonNegative = 0.01
    """The coefficient of the load-balancing loss."""
    rotation_steps: Natural = 2000
    """Train one routed expert at a time, each for this many steps. 0 trains all experts at once."""
    q_rank: Natural = 0
    """The size of the low-rank latent for queries. 0 projects the queries directly."""
    kv_rank: Count = 512
    """The size of the low-rank latent for keys and values."""
    plain_head_size: Count = 128
    """The number of channels in a query or key head that carry no position (NoPE)."""
    rotary_head_size: Annotated[Count, Field(multiple_of=2)] = 64
    """The number of channels in a query or key head that get the rotary embedding."""
    value_head_size: Count = 128
    """The number of channels in a value head."""
    rope_base: Annotated[float, Field(gt=1)] = 10000.0
    """The base of the rotary frequencies."""
    yarn_seq_len: Count = 4096
    """YaRN rescales the rotary frequencies if `data.seq_len` is longer than this."""
    yarn_factor: Annotated[float, Field(ge=1)] = 40.0
    """YaRN divides the lowest frequencies by this factor."""
    yarn_beta_fast: Positive = 32.0
    """Frequencies that complete more rotations than this within `yarn_seq_len` are left unchanged."""
    yarn_beta_slow: Positive = 1.0
    """Frequencies that complete fewer rotations than this within `yarn_seq_len` are divided by the whole factor."""
    yarn_mscale: Positive = 1.0
    """The strength of YaRN's correction to the attention's softmax scale."""

    adjustable = frozenset({"balance", "balance_weight", "rotation_steps"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.experts_per_token > self.experts:
            raise ValueError(
                f"model.experts_per_token={self.experts_per_token} is more than model.experts={self.experts}. Lower it."
            )
        if self.dense_layers >= self.layers:
            raise ValueError(
                f"model.dense_layers={self.dense_layers} leaves none of model.layers={self.layers} for experts. "
                "Lower it."
            )
        return self

    def depends_on_micro_batches(self) -> bool:
        return self.balance_weight > 0  # The load-balancing loss is computed for each micro-batch.


class DenoiserSettings(ModelSettings):
    """A bidirectional Transformer that restores masked tokens."""

    family: str = "denoiser"
    width: Count = 320
    """The size of the residual stream."""
    layers: Count = 6
    """The number of Transformer blocks."""
    heads: Count = 8
    """The number of attention heads."""
    mask_rate_min: Share = 0.05
    """The lowest mask rate. A sequence with scattered masks draws its rate uniformly between the lowest and highest."""
    mask_rate_max: Share = 1.0
    """The highest mask rate."""
    suffix_share: Share = 0.5
    """The fraction of training sequences that have their end masked, instead of scattered positions."""

    adjustable = frozenset({"mask_rate_min", "mask_rate_max", "suffix_share"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_heads(self.width, self.heads, rotary=True)
        if self.mask_rate_min > self.mask_rate_max:
            raise ValueError(
                f"model.mask_rate_min={self.mask_rate_min} is above model.mask_rate_max={self.mask_rate_max}. Lower it."
            )
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        return "pieces"

    def check_seq_len(self, seq_len: int) -> None:
        if seq_len < 4:
            raise ValueError(
                f"data.seq_len={seq_len} leaves no room between a sequence's start and end tokens. "
                "Raise it to 4 or more."
            )


class RWKV7Settings(ModelSettings):
    """An RWKV-7 recurrent network."""

    family: str = "rwkv7"
    width: Count = 128
    """The size of the residual stream."""
    layers: Count = 5
    """The number of blocks."""
    head_size: Count = 64
    """The number of channels in a head."""
    decay_rank: Count | None = None
    """The rank of the low-rank projection for the decay. By default all four ranks are derived from `width`."""
    rate_rank: Count | None = None
    """The rank of the low-rank projection for the in-context learning rate."""
    value_rank: Count | None = None
    """The rank of the low-rank projection for the value residual."""
    gate_rank: Count | None = None
    """The rank of the low-rank projection for the output gate."""
    logit_penalty: NonNegative = 1e-4
    """The objective gains half of this coefficient times the square of each position's largest logit."""

    adjustable = frozenset({"logit_penalty"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.head_size != 0:
            raise ValueError(
                f"model.width={self.width} is not divisible by model.head_size={self.head_size}. Change one of them."
            )
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        # Token ids without a tokenizer are taken to be speech, where each utterance is a sequence of its own.
        return "windows" if is_text else "documents"


class SRCNSettings(ModelSettings):
    """A spiking recurrent columnar network."""

    family: str = "srcn"
    columns: Count = 160
    """The number of columns on the ring, C."""
    neurons: Count = 384
    """The number of neurons in a column, M."""
    partners: Count = 8
    """The number of columns that feed each column, K."""
    substeps: Count = 4
    """The number of simulation steps for each token."""
    width: Count = 512
    """The size of the token embedding."""
    mlp_width: Count = 4096
    """The hidden size of the MLP that reads the spikes."""
    window: Count = 32
    """The number of positions in one optimizer update. Backpropagation through time is truncated between windows."""

    adjustable = frozenset({"window"})
    unshardable_because = "it is one layer, whose synapses every sub-step needs whole"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.partners > self.columns:
            raise ValueError(f"model.partners={self.partners} is more than model.columns={self.columns}. Lower it.")
        return self


class OwnSettings(ModelSettings):
    """The settings of a user's own family. Keys that are not declared here are passed on to its constructor."""

    model_config = ConfigDict(extra="allow")

    rows: SequenceLayout = "windows"
    """How the stream of tokens is cut into sequences; see [data](data.md#rows)."""

    @model_validator(mode="before")
    @classmethod
    def _infer_types_of_extra_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value if key in cls.model_fields else _infer_type(value) for key, value in values.items()}

    def layout(self, is_text: bool) -> SequenceLayout:
        return self.rows

    def depends_on_micro_batches(self) -> bool:
        return True  # It may use dropout or batch statistics.


def _infer_type(value: Any) -> Any:
    """Read a number, a boolean or a list from text.

    The command line gives only text, and the extra keys of a user's family have no declared type to convert it to.
    """
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        return float(value)
    if value.lower() in ("true", "false") or value.startswith("["):
        with suppress(yaml.YAMLError):
            return yaml.safe_load(value)
    return value


@dataclass(frozen=True)
class BuiltInFamily:
    """A row of `BUILT_IN_FAMILIES`."""

    settings: type[ModelSettings]
    model: str  # "module:Class". It is text, because importing the class would import torch.


# The one place where a built-in family is registered. The key is the value of `model.family`.
BUILT_IN_FAMILIES = {
    "gpt": BuiltInFamily(GPTSettings, "raylm.models.gpt:GPT"),
    "moe": BuiltInFamily(MoESettings, "raylm.models.moe:MoE"),
    "denoiser": BuiltInFamily(DenoiserSettings, "raylm.models.denoiser:Denoiser"),
    "rwkv7": BuiltInFamily(RWKV7Settings, "raylm.models.rwkv7:RWKV7"),
    "srcn": BuiltInFamily(SRCNSettings, "raylm.models.srcn:SRCN"),
}

# The settings class of each built-in family, by name.
FAMILIES: dict[str, type[ModelSettings]] = {name: family.settings for name, family in BUILT_IN_FAMILIES.items()}


def parse_model_settings(values: Any) -> Any:
    """Validate a `model` section with the settings class of the family that it names.

    Anything but a mapping, such as a `ModelSettings` instance, is returned as it is for pydantic to check.
    """
    if not isinstance(values, Mapping):
        return values
    family = str(values.get("family", DEFAULT_FAMILY))
    if family in FAMILIES:
        return FAMILIES[family].checked(values, "model")
    if ":" in family:
        return OwnSettings.checked(values, "model")
    raise ValueError(
        f"Unknown model.family={family}. {suggestion(family, FAMILIES)} Give your own family as file.py:Name."
    )
