"""The settings of every family. They import without torch, so that a mistake is reported at once."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import ConfigDict, Field, model_validator

from raylm.settings.section import Count, Fraction, Natural, NonNegative, Positive, Section, Share, suggestion

SequenceLayout = Literal["windows", "pieces", "documents"]


class ModelSettings(Section):
    family: str
    """`gpt`, `moe`, `denoiser`, `rwkv7`, `srcn`, or your own as `file.py:Name` or `package.module:Name`."""

    adjustable: ClassVar[frozenset[str]] = frozenset()  # What a further phase of the same weights may change.

    def continued(self, seq_len: int) -> Self:
        """These settings for a further phase of weights that were trained on rows of `seq_len`."""
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        """How the token stream is cut into rows."""
        return "windows"

    def check_row_length(self, seq_len: int) -> None:
        """Raise a ValueError if the model cannot take rows of this length."""


def _check_heads(width: int, heads: int, rotary: bool) -> None:
    if width % heads:
        raise ValueError(f"model.width={width} is not divisible by model.heads={heads}. Change one of them.")
    if rotary and width // heads % 2:
        raise ValueError(
            f"model.width={width} over model.heads={heads} is odd, and rotary positions turn pairs. Change one of them."
        )


class GPTSettings(ModelSettings):
    family: str = "gpt"
    style: Literal["gpt2", "llama", "modern"] = "gpt2"
    """The kind of block; see [gpt](families/gpt.md)."""
    width: Count = 768
    """The size of the residual stream."""
    layers: Count = 12
    """Blocks."""
    heads: Count = 12
    """Attention heads."""
    kv_heads: Count | None = None
    """Key and value heads, for grouped-query attention. By default `heads`."""
    mlp_width: Count | None = None
    """By default 4 × width; for `llama`, 8/3 × width rounded up to a multiple of 256."""
    dropout: Fraction = 0.0
    """On embeddings, attention and (but for `llama`) the MLP's output."""
    bias: bool = False
    """Biases in the attention's linear maps, and for `gpt2` in its MLPs and norms too."""
    tied: bool | None = None
    """Whether the embedding is the output matrix too. By default yes, but for `modern`."""
    context: Count | None = None
    """The most positions that the model can take. By default `data.seq_len`."""
    rope_base: Positive = 10000.0
    """The base of the rotary frequencies."""
    norm_eps: Positive = 1e-5
    """The norms' ε."""
    gelu: Literal["exact", "tanh"] = "exact"
    """For `gpt2`. OpenAI's published models use `tanh`."""
    logit_cap: Positive | None = None
    """Squash logits into ± this, by tanh."""
    vocab_multiple: Count = 1
    """Pad the vocabulary to a multiple of this, which GPUs multiply faster. Padding ids are never sampled."""

    adjustable = frozenset({"dropout"})

    def continued(self, seq_len: int) -> Self:
        """A learned position table keeps its size."""
        return self.model_copy(update={"context": self.context or seq_len}) if self.style == "gpt2" else self

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_heads(self.width, self.heads, rotary=self.style != "gpt2")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(
                f"model.heads={self.heads} is not divisible by model.kv_heads={self.kv_heads}. Change one of them."
            )
        return self

    def check_row_length(self, seq_len: int) -> None:
        if self.context and seq_len > self.context:
            raise ValueError(f"data.seq_len={seq_len} is more than the model's context of {self.context}. Lower it.")


class MoESettings(ModelSettings):
    family: str = "moe"
    width: Count = 1024
    """The size of the residual stream."""
    layers: Count = 20
    """Blocks."""
    dense_layers: Natural = 3
    """The first blocks, which have one MLP instead of experts."""
    heads: Count = 12
    """Attention heads."""
    mlp_width: Count = 4096
    """The width of the dense blocks' MLP."""
    experts: Count = 6
    """Routed experts in a block."""
    experts_per_token: Count = 2
    """How many of them a token is sent to."""
    shared_experts: Natural = 1
    """Experts that every token is sent to."""
    expert_width: Count = 1024
    """The width of one expert."""
    route_scale: Positive = 1.0
    """The sum of a token's expert weights."""
    router_bias: Literal["select", "logit", "none"] = "select"
    """How the router's bias acts and learns; see [moe](families/moe.md)."""
    balance: Literal["normalized", "raw"] = "normalized"
    """The balance loss. `raw` is the original's, which shrinking scores can cheat."""
    balance_weight: NonNegative = 0.01
    """The balance loss's coefficient."""
    rotation_steps: Natural = 2000
    """Steps for which one routed expert trains before the next; 0 trains all at once."""
    q_rank: Natural = 0
    """The size of the queries' latent; 0 for none."""
    kv_rank: Count = 512
    """The size of the keys' and values' latent."""
    plain_head_size: Count = 128
    """Components of a query or key that carry no position."""
    rotary_head_size: Annotated[Count, Field(multiple_of=2)] = 64
    """Components of a query or key that are rotated."""
    value_head_size: Count = 128
    """Components of a value."""
    rope_base: Annotated[float, Field(gt=1)] = 10000.0
    """The base of the rotary frequencies."""
    yarn_seq_len: Count = 4096
    """YaRN stretches the rotary frequencies if `data.seq_len` is more than this."""
    yarn_factor: Annotated[float, Field(ge=1)] = 40.0
    """By how much YaRN slows the slowest frequencies."""
    yarn_beta_fast: Positive = 32.0
    """Frequencies with more turns than this in `yarn_seq_len` are kept."""
    yarn_beta_slow: Positive = 1.0
    """Frequencies with fewer turns than this are slowed in full."""
    yarn_mscale: Positive = 1.0
    """The strength of YaRN's correction to the attention's scale."""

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


class DenoiserSettings(ModelSettings):
    family: str = "denoiser"
    width: Count = 320
    """The size of the residual stream."""
    layers: Count = 6
    """Blocks."""
    heads: Count = 8
    """Attention heads."""
    mask_rate_min: Share = 0.05
    """A scattered row's mask rate is drawn uniformly from here…"""
    mask_rate_max: Share = 1.0
    """…to here."""
    suffix_share: Share = 0.5
    """The share of training rows whose end is masked, rather than scattered positions."""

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

    def check_row_length(self, seq_len: int) -> None:
        if seq_len < 4:
            raise ValueError(f"data.seq_len={seq_len} leaves no room between a row's markers. Raise it to 4 or more.")


class RWKV7Settings(ModelSettings):
    family: str = "rwkv7"
    width: Count = 128
    """The size of the residual stream."""
    layers: Count = 5
    """Blocks."""
    head_size: Count = 64
    """Channels in a head."""
    decay_rank: Count | None = None
    """The low rank of the decay. The four ranks by default follow from `width`."""
    rate_rank: Count | None = None
    """The low rank of the write rate."""
    value_rank: Count | None = None
    """The low rank of the value mix."""
    gate_rank: Count | None = None
    """The low rank of the output gate."""
    logit_penalty: NonNegative = 1e-4
    """Half this times the squared largest logit is added to the objective."""

    adjustable = frozenset({"logit_penalty"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.head_size:
            raise ValueError(
                f"model.width={self.width} is not divisible by model.head_size={self.head_size}. Change one of them."
            )
        return self

    def layout(self, is_text: bool) -> SequenceLayout:
        return "windows" if is_text else "documents"


class SRCNSettings(ModelSettings):
    family: str = "srcn"
    columns: Count = 160
    """Columns on the ring, C."""
    neurons: Count = 384
    """Neurons in a column, M."""
    partners: Count = 8
    """Columns that feed a column, K."""
    substeps: Count = 4
    """Simulation steps for a token."""
    width: Count = 512
    """The size of the embedding."""
    mlp_width: Count = 4096
    """The width of the MLP that reads the spikes."""
    window: Count = 32
    """Tokens in one update. The gradient is cut between windows."""

    adjustable = frozenset({"window"})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.partners > self.columns:
            raise ValueError(f"model.partners={self.partners} is more than model.columns={self.columns}. Lower it.")
        return self


class OwnSettings(ModelSettings):
    """The settings of a user's family. Any further key goes to its constructor."""

    model_config = ConfigDict(extra="allow")

    rows: SequenceLayout = "windows"
    """How the token stream is cut into rows; see [data](data.md#rows)."""

    @model_validator(mode="before")
    @classmethod
    def _type_the_rest(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value if key in cls.model_fields else _typed(value) for key, value in values.items()}

    def layout(self, is_text: bool) -> SequenceLayout:
        return self.rows


def _typed(value: Any) -> Any:
    """A command line gives only text, and these keys have no declared type: read numbers, lists and booleans."""
    if isinstance(value, str):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
        if value.lower() in ("true", "false") or value.startswith("["):
            with suppress(yaml.YAMLError):
                return yaml.safe_load(value)
    return value


FAMILIES: dict[str, type[ModelSettings]] = {
    "gpt": GPTSettings,
    "moe": MoESettings,
    "denoiser": DenoiserSettings,
    "rwkv7": RWKV7Settings,
    "srcn": SRCNSettings,
}


def parse_model_settings(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    family = str(values.get("family", "gpt"))
    if family not in FAMILIES and ":" not in family:
        raise ValueError(f"Unknown model.family={family}. {suggestion(family, FAMILIES)} Yours would be file.py:Name.")
    return FAMILIES.get(family, OwnSettings).checked(values, "model")
