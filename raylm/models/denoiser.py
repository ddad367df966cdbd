"""The `denoiser` family: a bidirectional Transformer that restores masked tokens.

Training masks part of each sequence, either at scattered positions or from some position to the end. The model is told
the noise level, which is the fraction of tokens that are masked. The loss is the cross-entropy at the masked positions.
It is not a likelihood, so bits per byte and task scores come from a bound; see `raylm.models.likelihood_bound`.
Generation starts from masks and fills them in over several passes.

Source: this reproduces a small masked-denoising model for TinyStories, called "the original" below. It fills masks on
the cosine schedule of Chang et al., "MaskGIT: Masked Generative Image Transformer" (2022).

Shapes:
    ids     [batch, length]: the start token, then tokens and masks, then padding
    x       [batch, length, width], the residual stream
    noise   [batch], between 0 and 1
    time    [batch, width], the embedded noise level; diffusion models call the noise level "time"
    keys    [batch, length], true where the id is not padding
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.family import TRAINING_FLOPS_PER_MULTIPLY_ADD, Family, target_ranks
from raylm.models.layers import GatedMLP, RMSNorm, attend, check_context
from raylm.models.likelihood import Request, Scores
from raylm.models.likelihood_bound import bound_requests, bound_sequences
from raylm.models.sampling import sample_tokens
from raylm.models.structures import Batch, Cache, Group, Outcome, State, Sums
from raylm.ops import dispatch, upcast
from raylm.ops.cross_entropy import IGNORED, cross_entropy, head_loss
from raylm.ops.rotary import apply_rotary, rotary_frequencies, rotary_table
from raylm.settings.families import DenoiserSettings
from raylm.settings.sampling import Filling, Sampling
from raylm.vocabulary import Vocabulary

# The original's sizes and initialisation, which are the usual ones for a Transformer.
MLP_EXPANSION = 4
ROPE_BASE = 10000.0
INIT_STD = 0.02

# The noise level is embedded like the timestep of a diffusion model with 1,000 steps, in sinusoids whose frequencies
# fall from 1 to 1 / 10,000.
NOISE_SCALE = 1000
NOISE_FREQUENCY_BASE = 10000.0

SPECIAL_TOKENS = 3  # Padding, start and mask.

# On a GPU, a batch is padded to a multiple of this length. Its kernels are compiled and planned for each new shape.
GPU_LENGTH_MULTIPLE = 64

# Evaluation masks at the original's three rates, and with its fixed seed.
EVALUATION_RATES = (0.15, 0.5, 0.85)
EVALUATION_SEED = 2718
_METRICS = ("loss", "accuracy", "top5_accuracy", "unigram_loss", "unigram_accuracy")


def embed_noise(noise: Tensor, width: int) -> Tensor:
    """Map noise levels [batch] to sinusoidal embeddings [batch, width]: all sines first, and then all cosines."""
    half = width // 2
    exponents = -torch.arange(half, device=noise.device, dtype=noise.dtype) / max(half - 1, 1)
    frequencies = NOISE_FREQUENCY_BASE**exponents
    angles = NOISE_SCALE * noise[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def scattered_mask(length: int, rate: float, random: np.random.Generator) -> np.ndarray:
    """Return a boolean array that masks each position with probability `rate`, and always at least one."""
    is_masked = random.random(length) < rate
    if not is_masked.any():
        is_masked[random.integers(length)] = True
    return is_masked


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.time = nn.Linear(width, width, bias=False)
        self.attention_norm = RMSNorm(width)
        self.mlp_norm = RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.mlp = GatedMLP(width, MLP_EXPANSION * width)

    def forward(self, x: Tensor, time: Tensor, rotary: Tensor, keys: Tensor) -> Tensor:
        x = x + self.time(time)[:, None]

        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1))
        qk, v = qkv.split([2 * self.heads, self.heads], dim=2)
        q, k = apply_rotary(qk, rotary).chunk(2, dim=2)
        x = x + self.out(attend(q, k, v, keys=keys).flatten(2))

        return x + self.mlp(self.mlp_norm(x))


class Denoiser(Family):
    is_causal = False
    is_bound = True
    sampling = Filling(max_tokens=64, temperature=0.5, top_k=40)  # The original's defaults.
    settings: DenoiserSettings

    def __init__(self, settings: DenoiserSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        # The special tokens come after the tokenizer's ids, so any tokenizer works and no text can produce them.
        self.pad_id = vocabulary.size
        self.start_id = vocabulary.size + 1
        self.mask_id = vocabulary.size + 2

        width = settings.width
        self.frequencies = rotary_frequencies(width // settings.heads, ROPE_BASE)
        self.embedding = nn.Embedding(vocabulary.size + SPECIAL_TOKENS, width)
        self.positions = nn.Embedding(seq_len, width)
        self.time_mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(settings.layers))
        self.norm = RMSNorm(width)

        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith(("out.weight", "down.weight")):  # As in GPT-2, the residual projections start smaller.
                nn.init.normal_(parameter, std=INIT_STD / math.sqrt(2 * settings.layers))
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=INIT_STD)

    def features(self, ids: Tensor, cache: Cache | None = None, noise: Tensor | None = None) -> Tensor:
        """Unless `noise` is given, it is the fraction of each sequence's tokens that is masked. No cache is used."""
        length = ids.shape[1]
        check_context(length, self.context)
        x = self.embedding(ids) + self.positions.weight[:length]
        keys = ids != self.pad_id

        if noise is None:
            masked_count = (ids == self.mask_id).sum(1)
            maskable_count = (keys & (ids != self.start_id)).sum(1)
            noise = masked_count.to(x.dtype) / maskable_count.clamp(min=1)
        time = self.time_mlp(embed_noise(noise, self.settings.width))

        rotary = rotary_table(self.frequencies, start=0, length=length, like=x)
        for block in self.blocks:
            x = self.run(block, x, time, rotary, keys)
        return self.norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.embedding.weight)

    def flops_per_token(self) -> float:
        """Count the head at masked positions only. The noise level's layers run once per sequence, and are left out."""
        settings = self.settings
        mean_scattered_rate = (settings.mask_rate_min + settings.mask_rate_max) / 2
        # A masked suffix covers half of its sequence on average.
        masked_fraction = settings.suffix_share / 2 + (1 - settings.suffix_share) * mean_scattered_rate
        head = masked_fraction * self.embedding.weight.numel()

        # Attention has four square projections, and two products over the whole sequence. The MLP has three matrices.
        projections = (4 + 3 * MLP_EXPANSION) * settings.width**2
        attention = 2 * self.seq_len * settings.width
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * (settings.layers * (projections + attention) + head)

    def parameter_groups(self) -> list[Group]:
        """As in the original, weight decay applies to every parameter."""
        return [Group("all", list(self.parameters()))]

    def hidden_matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]

    def input_tables(self) -> list[Tensor]:
        """The token embedding is left out, because it is also the output matrix."""
        return [self.positions.weight]

    # Training.

    def masked(self, rows: Sequence[np.ndarray], picks: Sequence[np.ndarray]) -> Batch:
        """Make a batch in which the positions that are true in `picks` are masked, and are the only targets."""
        length = self._padded_length(1 + max(len(sequence) for sequence in rows))
        inputs = np.full((len(rows), length), self.pad_id, np.int64)
        inputs[:, 0] = self.start_id
        targets = np.full_like(inputs, IGNORED)

        for index, (sequence, is_masked) in enumerate(zip(rows, picks, strict=True)):
            ids = sequence.astype(np.int64)
            after_start = slice(1, 1 + len(ids))
            inputs[index, after_start] = np.where(is_masked, self.mask_id, ids)
            targets[index, after_start] = np.where(is_masked, ids, IGNORED)
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))

    def _padded_length(self, length: int) -> int:
        """Padding changes no result, because it is neither a key, nor a target, nor part of the noise level."""
        if dispatch.device_type(self.embedding.weight) == "cpu":
            return length
        rounded_up = math.ceil(length / GPU_LENGTH_MULTIPLE) * GPU_LENGTH_MULTIPLE
        return max(length, min(rounded_up, self.seq_len))

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        masks = [self._draw_training_mask(len(sequence), random) for sequence in rows]
        return [self.masked(rows, masks)]

    def _draw_training_mask(self, length: int, random: np.random.Generator) -> np.ndarray:
        if random.random() < self.settings.suffix_share:
            suffix_start = random.integers(length)
            return np.arange(length) >= suffix_start
        rate = random.uniform(self.settings.mask_rate_min, self.settings.mask_rate_max)
        return scattered_mask(length, rate, random)

    def objective(self, batch: Batch, state: State) -> Outcome:
        features = self.features(batch.inputs)
        objective, loss = head_loss(features, self.embedding.weight, batch.targets, compile=self.compiled is not None)
        return Outcome(objective, {"loss": loss}, state)

    # Evaluation.

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        """Return sums with one entry for each of EVALUATION_RATES, and two more sums for the likelihood bound.

        A mask depends only on the rate and on the sequence's index in its split, so all runs get the same masks.
        """
        sums = {name: unigram.new_zeros(len(EVALUATION_RATES)) for name in (*_METRICS, "targets")}
        for index, rate in enumerate(EVALUATION_RATES):
            masks = [
                scattered_mask(len(sequence), rate, np.random.default_rng([EVALUATION_SEED, index, number]))
                for sequence, number in zip(rows, numbers, strict=True)
            ]
            batch = self.masked(rows, masks).map(lambda tensor: tensor.to(self.device))
            is_scored = batch.targets != IGNORED
            features = self.features(batch.inputs)

            for logits, targets in self.logits_in_chunks(features[is_scored], batch.targets[is_scored]):
                ranks = target_ranks(logits, targets)
                sums["loss"][index] += cross_entropy(logits, targets)
                sums["accuracy"][index] += (ranks == 1).sum()
                sums["top5_accuracy"][index] += (ranks <= 5).sum()
                sums["unigram_loss"][index] -= unigram[targets].sum()
                sums["unigram_accuracy"][index] += (targets == unigram.argmax()).sum()
                sums["targets"][index] += len(targets)

        sums["loss_bound"] = unigram.new_tensor(-bound_sequences(self, rows, numbers))
        sums["bound_targets"] = unigram.new_tensor(sum(len(sequence) for sequence in rows))
        return sums

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """Report each metric as its unweighted mean over the mask rates, and also for each rate."""
        by_rate = {name: sums[name] / sums["targets"] for name in _METRICS}
        metrics = {name: float(values.mean()) for name, values in by_rate.items()}
        metrics["targets"] = round(float(sums["targets"].sum()))
        if "loss_bound" in sums:  # A subclass may have its own `evaluate`.
            metrics["loss_bound"] = float(sums["loss_bound"] / sums["bound_targets"])

        for index, rate in enumerate(EVALUATION_RATES):
            for name, values in by_rate.items():
                metrics[f"mask_{rate}/{name}"] = float(values[index])
            metrics[f"mask_{rate}/targets"] = round(float(sums["targets"][index]))
        return metrics

    # Scoring continuations.

    @property
    def longest_continuation(self) -> int:
        return self.seq_len - 1  # The start token takes a position.

    def score_requests(self, requests: Sequence[Request], before_pass: Callable[[], object]) -> Scores:
        return bound_requests(self, requests, before_pass)

    # Generation.

    def fill(self, ids: list[int], sampling: Filling, random: torch.Generator, may_end: bool) -> Iterator[list[int]]:
        """Fill the masks in `ids`, and yield the sequence after each pass. Tokens that are known never change.

        Each pass proposes a token for every mask, and keeps some of the proposals. `may_end` allows the end id.
        """
        sequence = torch.tensor(ids)
        total_masks = int((sequence == self.mask_id).sum())
        passes = min(sampling.passes, total_masks)
        excluded_ids = list(self.never_sampled(self.vocabulary.size + SPECIAL_TOKENS))
        if not may_end:
            excluded_ids.append(self.vocabulary.end_id)

        for pass_number in range(1, passes + 1):
            masked_positions = (sequence == self.mask_id).nonzero()[:, 0]
            if len(masked_positions) == 0:
                return

            features = self.features(sequence[None].to(self.device))[0, masked_positions]
            logits = upcast(self.logits(features)).cpu()
            logits[:, excluded_ids] = -math.inf
            proposals = sample_tokens(logits, sampling, random, seen=sequence.tolist())
            confidence = logits.softmax(-1).gather(1, proposals[:, None])[:, 0]

            masks_to_leave = _masks_left_after(pass_number, passes, total_masks)
            scheduled_count = max(1, len(masked_positions) - masks_to_leave)
            kept = _proposals_to_keep(confidence, scheduled_count, sampling)
            sequence[masked_positions[kept]] = proposals[kept]
            yield sequence.tolist()

    def generate(self, prompt: list[int], sampling: Sampling, suffix: list[int] | None = None) -> list[int]:
        """Fill a gap of `sampling.gap` tokens before the suffix or, without a suffix, continue the prompt."""
        assert isinstance(sampling, Filling)
        generator = torch.Generator().manual_seed(sampling.seed)
        if suffix is None:
            return self._continue_prompt(prompt, sampling, generator)
        return self._fill_gap(prompt, suffix, sampling, generator)

    def _fill_gap(
        self, prompt: list[int], suffix: list[int], sampling: Filling, generator: torch.Generator
    ) -> list[int]:
        gap = [self.mask_id] * sampling.gap
        ids = [self.start_id, *prompt, *gap, *suffix, self.vocabulary.end_id]
        if len(ids) > self.seq_len:
            raise UserError(f"Prompt, gap and suffix take {len(ids)} of {self.seq_len} positions. Shorten them.")

        *_, filled = self.fill(ids, sampling, generator, may_end=False)
        gap_start = 1 + len(prompt)
        return filled[gap_start : gap_start + sampling.gap]

    def _continue_prompt(self, prompt: list[int], sampling: Filling, generator: torch.Generator) -> list[int]:
        """Append and fill one block of masks at a time. Each block sees as many of the latest tokens as fit."""
        end_id = self.vocabulary.end_id
        largest_block = self.seq_len - 2  # This leaves room for the start token and for one token of context.

        generated: list[int] = []
        while len(generated) < sampling.max_tokens:
            block_size = min(sampling.block, sampling.max_tokens - len(generated), largest_block)
            context_size = self.seq_len - 1 - block_size
            context = (prompt + generated)[-context_size:]
            block = [self.mask_id] * block_size

            *_, filled = self.fill([self.start_id, *context, *block], sampling, generator, may_end=True)
            generated += filled[-block_size:]
            if sampling.stop_at_end and end_id in generated:
                return generated[: generated.index(end_id)]
        return generated


def _masks_left_after(pass_number: int, passes: int, total_masks: int) -> int:
    """Follow a cosine from all masks to none, so that the early passes, which know least, fill the fewest."""
    if pass_number == passes:
        return 0
    return math.floor(total_masks * math.cos(math.pi * pass_number / (2 * passes)))


def _proposals_to_keep(confidence: Tensor, count: int, sampling: Filling) -> Tensor:
    """Return the indices of `count` proposals. The adaptive policy keeps more if more of them reach its threshold."""
    if sampling.policy == "left_to_right":
        return torch.arange(count)
    if sampling.policy == "adaptive":
        count = max(count, int((confidence >= sampling.threshold).sum()))
    return confidence.argsort(descending=True, stable=True)[:count]


# Released names, which users' stored families may import.
noise_code = embed_noise
scattered = scattered_mask
