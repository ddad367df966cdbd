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
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import ConfigDict, Field, model_validator

from raylm.settings.notebook_code import name_of
from raylm.settings.parsing import FirstReleaseLoader, TooLarge
from raylm.settings.section import Count, Fraction, Natural, NonNegative, Positive, Section, Share, Switch, suggestion

# How the stream of tokens is cut into training sequences. docs/data.md describes each layout.
SequenceLayout = Literal["windows", "pieces", "documents"]

DEFAULT_FAMILY = "gpt"
PART_KEYS = ("mixer", "mlp")
CODE_KEYS = ("family", *PART_KEYS)  # The keys that may name a user's class. A model folder holds its file as KEY.py.

# Limits on sizes, far above those of any published model. A mistyped size would otherwise grow until it is killed.
MAX_WIDTH = 1_000_000
MAX_LAYERS = 2_000
MAX_PARTS = 20_000  # Of the heads or experts in a layer, and of the columns of `srcn`.
MAX_LENGTH = 100_000_000
MAX_ROWS = 10_000_000_000
MAX_EXPERTS_IN_ALL = 100_000  # Each expert is a module of its own, so building them takes time even without memory.
MAX_PARAMETERS = 20_000_000_000_000

Width = Annotated[Count, Field(le=MAX_WIDTH)]
Layers = Annotated[Count, Field(le=MAX_LAYERS)]
Parts = Annotated[Count, Field(le=MAX_PARTS)]
Length = Annotated[Count, Field(le=MAX_LENGTH)]
Rows = Annotated[Count, Field(le=MAX_ROWS)]


class ModelSettings(Section):
    """What the settings of all families have in common."""

    family: str
    """The name of a built-in family, each of which has a section below, or your own class as `file.py:Name` or
    `package.module:Name`."""

    # The keys that may change when training continues from existing weights. The others describe those weights.
    adjustable: ClassVar[frozenset[str]] = frozenset()
    unshardable_because: ClassVar[str | None] = None  # The reason why `train.parallel=fsdp` is refused, if it is.
    unmaskable_because: ClassVar[str | None] = None  # The reason why `model.mask_documents` is refused, if it is.

    @property
    def built_in_family(self) -> str | None:
        """The built-in family that these are the settings of, also for a user's subclass of it."""
        return self.family

    def code_references(self) -> dict[str, str]:
        """Return the settings that name a user's class, by their key in `CODE_KEYS`."""
        return {"family": self.family} if ":" in self.family else {}

    def replaced_keys(self) -> dict[str, str]:
        """Return the keys that are set but describe only a layer that a user's part replaces, with that part's key."""
        return {}

    def continued(self, seq_len: int) -> Self:
        """Return the settings for continuing from weights that were trained on sequences of `seq_len`."""
        return self

    def keeping_context(self, earlier_seq_len: int) -> Self:
        """Return the settings with which weights can still read the longer sequences that they were once trained on."""
        return self

    def document_start_id(self) -> int | None:
        """Return the id that the model reads before each document, if it has one."""
        return None

    def layout(self, is_text: bool) -> SequenceLayout:
        """Return how this family wants the stream of tokens cut into sequences."""
        return "windows"

    def check_seq_len(self, seq_len: int) -> None:
        """Raise a ValueError if the model cannot take sequences of this length."""

    def depends_on_micro_batches(self) -> bool:
        """Return whether micro-batches change more than rounding in a run that began under release 0.1.0."""
        return False


def _check_parameters(settings: ModelSettings, estimate: int, *keys: str) -> None:
    """Refuse sizes that are each within their limit, but too large together. `keys` are those behind the estimate."""
    if estimate > MAX_PARAMETERS:
        sizes = ", ".join(f"model.{key}={getattr(settings, key)}" for key in keys if getattr(settings, key))
        raise ValueError(
            f"{sizes} make about {estimate:.1e} parameters, and the limit is {MAX_PARAMETERS:.0e}. Lower one of them."
        )


def _check_heads(width: int, heads: int, rotary: bool) -> None:
    if width % heads != 0:
        raise ValueError(f"model.width={width} is not divisible by model.heads={heads}. Change one of them.")
    head_size = width // heads
    if rotary and head_size % 2 != 0:
        raise ValueError(
            f"model.width={width} divided by model.heads={heads} is odd, and rotary embeddings need an even head size. "
            "Change one of them."
        )


_ROPE_SCALING_KEYS = ("rope_factor", "rope_original_context", "rope_low_freq_factor", "rope_high_freq_factor")
_LLAMA_ONLY_KEYS = ("head_size", "qkv_bias", "qk_norm", *_ROPE_SCALING_KEYS)
_ATTENTION_ONLY_KEYS = ("kv_heads", "rope_base", *_LLAMA_ONLY_KEYS)


class GPTSettings(ModelSettings):
    """A decoder-only Transformer."""

    family: str = "gpt"
    style: Literal["gpt2", "llama", "modern"] = "gpt2"
    """The kind of Transformer block; see [gpt](families/gpt.md)."""
    width: Width = 768
    """The size of the residual stream."""
    layers: Layers = 12
    """The number of Transformer blocks."""
    heads: Parts = 12
    """The number of attention heads."""
    kv_heads: Parts | None = None
    """The number of key and value heads, for grouped-query attention. The default is `heads`."""
    mlp_width: Width | None = None
    """The MLP's hidden size. The default is 4 × width, or for `llama` 8/3 × width rounded up to a multiple of 256."""
    dropout: Fraction = 0.0
    """The dropout probability for the embeddings, the attention and, except in `llama`, the MLP's output."""
    bias: bool = False
    """Add biases to the attention's linear layers. In `gpt2`, add them to the MLPs and the norms too."""
    tied: bool | None = None
    """Tie the output matrix to the token embedding. By default they are tied, except in `modern`."""
    context: Length | None = None
    """The longest sequence that the model can take. The default is `data.seq_len`."""
    rope_base: Positive = 10000.0
    """The base of the rotary frequencies."""
    norm_eps: Positive = 1e-5
    """The ε of the normalization layers."""
    gelu: Literal["exact", "tanh"] = "exact"
    """The form of GELU in `gpt2`. OpenAI's published models use `tanh`."""
    logit_cap: Positive | None = None
    """Soft-cap the logits with tanh, so that they stay between minus and plus this value."""
    vocab_multiple: Length = 1
    """Pad the vocabulary to a multiple of this, which is faster on GPUs. The padding ids are never sampled."""
    value_embeddings: Switch = None
    """In the last block and every second one before it, add a token embedding of its own to the attention's values."""
    residual_weights: Switch = None
    """Before each block, rescale the residual stream and add the embeddings to it, with two learned weights."""
    token_shift: Switch = None
    """Add a learned fraction of the previous position to the input of each attention layer and each MLP."""
    bigram_rows: Rows | None = None
    """Add an embedding of each pair of neighbouring tokens, from a hash table with this many rows."""
    head_size: Annotated[Width, Field(multiple_of=2)] | None = None
    """For `llama`: the number of channels in a head. The default is `width` / `heads`."""
    qkv_bias: Switch = None
    """For `llama`: add biases to the queries, keys and values but not to the attention's output, as Qwen 2 does."""
    qk_norm: Switch = None
    """For `llama`: apply an RMSNorm with a learned weight to each head's queries and keys, as Qwen 3 does."""
    rope_factor: Annotated[float, Field(ge=1)] | None = None
    """For `llama`: divide the lowest rotary frequencies by this, as Llama 3.1 does. It needs the next three keys."""
    rope_original_context: Length | None = None
    """The context that the model had before `rope_factor` extended it."""
    rope_low_freq_factor: Positive | None = None
    """Frequencies that complete fewer rotations than this within the original context are divided by `rope_factor`."""
    rope_high_freq_factor: Positive | None = None
    """Frequencies that complete more rotations than this within the original context are left unchanged."""
    start_id: Natural | None = None
    """The id of a start token, which the model reads before each document. A published model brings its own."""
    mask_documents: Switch = None
    """Let no position see an earlier document of its sequence; see [training](training.md#masking-documents)."""
    mixer: str | None = None
    """Your own module in place of each block's attention, as `file.py:Name`; see
    [your own architecture](own-family.md#one-part-of-gpt)."""
    mlp: str | None = None
    """Your own module in place of each block's MLP, as `file.py:Name`."""

    adjustable = frozenset({"dropout", "mask_documents"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in _LLAMA_ONLY_KEYS:
            if getattr(self, key) and self.style != "llama":
                raise ValueError(f"model.{key} is only for model.style=llama, and not for {self.style}. Leave it out.")
        if not self.head_size:
            _check_heads(self.width, self.heads, rotary=self.style != "gpt2")
        if self.kv_heads and self.heads % self.kv_heads != 0:
            raise ValueError(
                f"model.heads={self.heads} is not divisible by model.kv_heads={self.kv_heads}. Change one of them."
            )
        self._check_rope_scaling()
        self._check_parts()

        block = 4 * self.heads * self.channels_per_head + 2 * (self.mlp_width or 4 * self.width)
        tables = self.vocab_multiple + (self.bigram_rows or 0) + (self.context or 0)
        keys = ("layers", "width", "heads", "head_size", "mlp_width", "context", "bigram_rows")
        _check_parameters(self, self.width * (self.layers * block + tables), *keys)
        return self

    def _check_rope_scaling(self) -> None:
        missing = [key for key in _ROPE_SCALING_KEYS if getattr(self, key) is None]
        if 0 < len(missing) < len(_ROPE_SCALING_KEYS):
            raise ValueError(f"Scaling the rotary frequencies needs model.{missing[0]} as well. Add it.")
        low, high = self.rope_low_freq_factor, self.rope_high_freq_factor
        if low and high and low > high:
            raise ValueError(f"model.rope_low_freq_factor={low} is above model.rope_high_freq_factor={high}. Lower it.")

    def _check_parts(self) -> None:
        for key in PART_KEYS:
            reference = getattr(self, key)
            if reference is not None and ":" not in reference:
                raise ValueError(f"model.{key}={reference} names no class. Give file.py:Name or package.module:Name.")
        if self.mixer and self.mask_documents:
            raise ValueError(
                "model.mask_documents cannot hold with model.mixer, which is not told where documents start. "
                "Set model.mask_documents=false."
            )
        if self.mixer and self.value_embeddings:
            raise ValueError(
                "model.value_embeddings are added to the attention's values, and model.mixer replaces the attention. "
                "Set model.value_embeddings=false."
            )

    def code_references(self) -> dict[str, str]:
        return super().code_references() | {key: getattr(self, key) for key in PART_KEYS if getattr(self, key)}

    def replaced_keys(self) -> dict[str, str]:
        if ":" in self.family:
            return {}  # A subclass may read any of them.
        parts = dict.fromkeys(_ATTENTION_ONLY_KEYS, "mixer") | {"gelu": "mlp"}
        if self.style != "gpt2":
            parts["bias"] = "mixer"
        return {
            key: part
            for key, part in parts.items()
            if getattr(self, part) and getattr(self, key) != GPTSettings.model_fields[key].default
        }

    @property
    def channels_per_head(self) -> int:
        return self.head_size or self.width // self.heads

    def document_start_id(self) -> int | None:
        return self.start_id

    def keeping_context(self, earlier_seq_len: int) -> Self:
        if self.context or self.style == "gpt2":
            return self
        return self.model_copy(update={"context": earlier_seq_len})  # No weight depends on it in the rotary styles.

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
    width: Width = 1024
    """The size of the residual stream."""
    layers: Layers = 20
    """The number of Transformer blocks."""
    dense_layers: Natural = 3
    """The number of blocks at the start that have one dense MLP instead of experts."""
    heads: Parts = 12
    """The number of attention heads."""
    mlp_width: Width = 4096
    """The hidden size of a dense block's MLP."""
    experts: Parts = 6
    """The number of routed experts in a block."""
    experts_per_token: Parts = 2
    """The number of routed experts that each token is sent to."""
    shared_experts: Annotated[Natural, Field(le=MAX_PARTS)] = 1
    """The number of shared experts, which every token is sent to."""
    expert_width: Width = 1024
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
    q_rank: Annotated[Natural, Field(le=MAX_WIDTH)] = 0
    """The size of the low-rank latent for queries. 0 projects the queries directly."""
    kv_rank: Width = 512
    """The size of the low-rank latent for keys and values."""
    plain_head_size: Width = 128
    """The number of channels in a query or key head that carry no position (NoPE)."""
    rotary_head_size: Annotated[Width, Field(multiple_of=2)] = 64
    """The number of channels in a query or key head that get the rotary embedding."""
    value_head_size: Width = 128
    """The number of channels in a value head."""
    rope_base: Annotated[float, Field(gt=1)] = 10000.0
    """The base of the rotary frequencies."""
    yarn_seq_len: Length = 4096
    """YaRN rescales the rotary frequencies if `data.seq_len` is longer than this."""
    yarn_factor: Annotated[float, Field(ge=1)] = 40.0
    """YaRN divides the lowest frequencies by this factor."""
    yarn_beta_fast: Positive = 32.0
    """Frequencies that complete more rotations than this within `yarn_seq_len` are left unchanged."""
    yarn_beta_slow: Positive = 1.0
    """Frequencies that complete fewer rotations than this within `yarn_seq_len` are divided by the whole factor."""
    yarn_mscale: Positive = 1.0
    """The strength of YaRN's correction to the attention's softmax scale."""
    mask_documents: Switch = None
    """Let no position see an earlier document of its sequence; see [training](training.md#masking-documents)."""

    adjustable = frozenset({"balance", "balance_weight", "rotation_steps", "mask_documents"})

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
        if self.layers * self.experts > MAX_EXPERTS_IN_ALL:
            raise ValueError(
                f"model.layers={self.layers} times model.experts={self.experts} is above the limit of "
                f"{MAX_EXPERTS_IN_ALL:,} experts in all. Lower one of them."
            )

        head_channels = self.heads * (self.plain_head_size + self.rotary_head_size + self.value_head_size)
        attention = head_channels * (self.width + self.kv_rank + self.q_rank)
        experts = 3 * self.width * self.expert_width * (self.experts + self.shared_experts)
        dense = 3 * self.width * self.mlp_width
        estimate = self.layers * attention + (self.layers - self.dense_layers) * experts + self.dense_layers * dense
        keys = ("layers", "width", "heads", "kv_rank", "mlp_width", "experts", "shared_experts", "expert_width")
        _check_parameters(self, estimate, *keys)
        return self

    def depends_on_micro_batches(self) -> bool:
        return self.balance_weight > 0  # The load-balancing loss is computed for each micro-batch.


class DenoiserSettings(ModelSettings):
    """A bidirectional Transformer that restores masked tokens."""

    family: str = "denoiser"
    width: Width = 320
    """The size of the residual stream."""
    layers: Layers = 6
    """The number of Transformer blocks."""
    heads: Parts = 8
    """The number of attention heads."""
    mask_rate_min: Share = 0.05
    """The lowest mask rate. A sequence with scattered masks draws its rate uniformly between the lowest and highest."""
    mask_rate_max: Share = 1.0
    """The highest mask rate."""
    suffix_share: Share = 0.5
    """The fraction of training sequences that have their end masked, instead of scattered positions."""

    adjustable = frozenset({"mask_rate_min", "mask_rate_max", "suffix_share"})
    unmaskable_because = "each of its sequences holds only one document already"

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_heads(self.width, self.heads, rotary=True)
        if self.mask_rate_min > self.mask_rate_max:
            raise ValueError(
                f"model.mask_rate_min={self.mask_rate_min} is above model.mask_rate_max={self.mask_rate_max}. Lower it."
            )
        _check_parameters(self, 12 * self.layers * self.width**2, "layers", "width")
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
    width: Width = 128
    """The size of the residual stream."""
    layers: Layers = 5
    """The number of blocks."""
    head_size: Width = 64
    """The number of channels in a head."""
    decay_rank: Width | None = None
    """The rank of the low-rank projection for the decay. By default all four ranks are derived from `width`."""
    rate_rank: Width | None = None
    """The rank of the low-rank projection for the in-context learning rate."""
    value_rank: Width | None = None
    """The rank of the low-rank projection for the value residual."""
    gate_rank: Width | None = None
    """The rank of the low-rank projection for the output gate."""
    logit_penalty: NonNegative = 1e-4
    """The objective gains half of this coefficient times the square of each position's largest logit."""
    embedding_rows: Length | None = None
    """Pad the embedding and the head to this many rows, as some checkpoints do. The padding ids are never sampled."""
    mask_documents: Switch = None
    """Reset the state and the token shift before each document; see [training](training.md#masking-documents)."""

    adjustable = frozenset({"logit_penalty", "mask_documents"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.head_size != 0:
            raise ValueError(
                f"model.width={self.width} is not divisible by model.head_size={self.head_size}. Change one of them."
            )
        rank_keys = ("decay_rank", "rate_rank", "value_rank", "gate_rank")
        block = 12 * self.width + 2 * sum(getattr(self, key) or 0 for key in rank_keys)
        estimate = self.width * (self.layers * block + 2 * (self.embedding_rows or 0))
        _check_parameters(self, estimate, "layers", "width", *rank_keys, "embedding_rows")
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        # Token ids without a tokenizer are taken to be speech, where each utterance is a sequence of its own.
        return "windows" if is_text else "documents"


class SRCNSettings(ModelSettings):
    """A spiking recurrent columnar network."""

    family: str = "srcn"
    columns: Parts = 160
    """The number of columns on the ring, C."""
    neurons: Width = 384
    """The number of neurons in a column, M."""
    partners: Parts = 8
    """The number of columns that feed each column, K."""
    substeps: Layers = 4
    """The number of simulation steps for each token."""
    width: Width = 512
    """The size of the token embedding."""
    mlp_width: Width = 4096
    """The hidden size of the MLP that reads the spikes."""
    window: Length = 32
    """The number of positions in one optimizer update. Backpropagation through time is truncated between windows."""

    adjustable = frozenset({"window"})
    unshardable_because = "it is one layer, whose synapses every sub-step needs whole"
    unmaskable_because = "its neurons adapt their thresholds over all documents, and even from step to step"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.partners > self.columns:
            raise ValueError(f"model.partners={self.partners} is more than model.columns={self.columns}. Lower it.")
        estimate = self.columns * self.neurons * (self.partners * self.neurons + self.width + self.mlp_width)
        _check_parameters(self, estimate, "columns", "neurons", "partners", "width", "mlp_width")
        return self


class _WithFreeKeys(ModelSettings):
    """Settings that also take keys of the user's own."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _infer_types_of_extra_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {key: value if key in cls.model_fields else _infer_type(value) for key, value in values.items()}
        except TooLarge as error:
            raise ValueError(f"A setting of model.family={values.get('family')} cannot be read: {error}.") from None


class OwnSettings(_WithFreeKeys):
    """The settings of a user's own family. Keys that are not declared here are passed on to its constructor."""

    rows: SequenceLayout = "windows"
    """How the stream of tokens is cut into sequences; see [data](data.md#sequences)."""

    @property
    def built_in_family(self) -> None:
        return None

    def layout(self, is_text: bool) -> SequenceLayout:
        return self.rows

    def depends_on_micro_batches(self) -> bool:
        return True  # It may use dropout or batch statistics.


class SubclassSettings(_WithFreeKeys):
    """The settings of a user's subclass of a built-in family. `subclass_settings` adds those of that family."""

    extends: str
    """The built-in family that your class is a subclass of, all of whose keys it then takes. raylm finds this out by
    itself, unless the class inherits through another file."""

    @property
    def built_in_family(self) -> str:
        return self.extends

    def __reduce__(self) -> tuple[Any, ...]:
        """The class is made at run time, so pickle cannot find it by its name."""
        return parse_model_settings, (self.model_dump(exclude_unset=True),)


@cache
def subclass_settings(family: str) -> type[ModelSettings]:
    base = FAMILIES[family]
    namespace = {"__module__": __name__, "model_config": ConfigDict(extra="allow")}
    return type(f"Subclass{base.__name__}", (base, SubclassSettings), namespace)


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
            return yaml.load(value, FirstReleaseLoader)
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
    classes = {key: name_of(values[key]) for key in CODE_KEYS if isinstance(values.get(key), type)}
    values = {**values, **classes}
    family = str(values.get("family", DEFAULT_FAMILY))
    if family in FAMILIES:
        settings_class = FAMILIES[family]
    elif ":" not in family:
        raise ValueError(
            f"Unknown model.family={family}. {suggestion(family, FAMILIES)} Give your own family as file.py:Name."
        )
    elif str(values.get("extends")) in FAMILIES:
        settings_class = subclass_settings(values["extends"])
    else:
        return OwnSettings.checked(values, "model")

    if "mask_documents" in values and settings_class.unmaskable_because:
        raise ValueError(
            f"model.family={family} has no model.mask_documents, because {settings_class.unmaskable_because}. "
            "Leave it out."
        )
    return settings_class.checked(values, "model")
