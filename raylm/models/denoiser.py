"""A bidirectional Transformer that restores masked tokens, told what share of them is masked."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raylm.errors import UserError
from raylm.models.family import Batch, Cache, Family, Group, Outcome, State, Sums
from raylm.models.layers import GatedMLP, RMSNorm, advance, attend
from raylm.models.sampling import choose
from raylm.ops import rotary, wide
from raylm.ops.cross_entropy import IGNORED, cross_entropy, head_loss
from raylm.settings.families import DenoiserSettings
from raylm.settings.sampling import Filling, Sampling
from raylm.vocabulary import Vocabulary

EVALUATION_RATES = (0.15, 0.5, 0.85)
EVALUATION_SEED = 2718
_SCORES = ("loss", "accuracy", "top5_accuracy", "unigram_loss", "unigram_accuracy")


def noise_code(noise: Tensor, width: int) -> Tensor:
    half = width // 2
    rates = 10000.0 ** (-torch.arange(half, device=noise.device, dtype=noise.dtype) / max(half - 1, 1))
    angles = 1000 * noise[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


def scattered(length: int, rate: float, random: np.random.Generator) -> np.ndarray:
    picked = random.random(length) < rate
    if not picked.any():
        picked[random.integers(length)] = True
    return picked


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.time = nn.Linear(width, width, bias=False)
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.mlp = GatedMLP(width, 4 * width)

    def forward(self, x: Tensor, time: Tensor, turns: Tensor, keys: Tensor) -> Tensor:
        x = x + self.time(time)[:, None]
        qk, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1)).split(2 * self.heads, 2)
        q, k = rotary.rotate(qk, turns).chunk(2, 2)
        x = x + self.out(attend(q, k, v, keys=keys).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Denoiser(Family):
    is_causal = False
    sampling = Filling(max_tokens=64, temperature=0.5, top_k=40)
    settings: DenoiserSettings

    def __init__(self, settings: DenoiserSettings, vocabulary: Vocabulary, seq_len: int) -> None:
        super().__init__(settings, vocabulary, seq_len)
        width = settings.width
        # Its three markers come after the tokenizer's ids, so any tokenizer serves and no text can spell them.
        self.pad_id, self.start_id, self.mask_id = range(vocabulary.size, vocabulary.size + 3)
        self.frequencies = rotary.frequencies(width // settings.heads, 10000.0)
        self.embedding = nn.Embedding(vocabulary.size + 3, width)
        self.positions = nn.Embedding(seq_len, width)
        self.time_mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(settings.layers))
        self.norm = RMSNorm(width)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                into_stream = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * settings.layers) if into_stream else 0.02)

    def features(self, ids: Tensor, cache: Cache | None = None, noise: Tensor | None = None) -> Tensor:
        """The noise level is the share of a row's tokens that is masked, unless it is given."""
        length = ids.shape[1]
        advance(None, length, self.context)
        x, keys = self.embedding(ids) + self.positions.weight[:length], ids != self.pad_id
        if noise is None:
            noise = (ids == self.mask_id).sum(1).to(x.dtype) / (keys & (ids != self.start_id)).sum(1).clamp(min=1)
        time = self.time_mlp(noise_code(noise, self.settings.width))
        turns = rotary.turns(self.frequencies, 0, length, x)
        for block in self.blocks:
            x = self.run(block, x, time, turns, keys)
        return self.norm(x)

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.embedding.weight)

    def flops_per_token(self) -> float:
        """The maps of the noise level run once a row, and the output product on masked tokens only."""
        settings = self.settings
        scattered_rate = (settings.mask_rate_min + settings.mask_rate_max) / 2
        masked = settings.suffix_share / 2 + (1 - settings.suffix_share) * scattered_rate
        blocks = settings.layers * (16 * settings.width**2 + 2 * self.seq_len * settings.width)
        return 6.0 * (blocks + masked * self.embedding.weight.numel())

    def parameter_groups(self) -> list[Group]:
        return [Group("all", list(self.parameters()))]

    def hidden_matrices(self) -> list[Tensor]:
        return [parameter for parameter in self.blocks.parameters() if parameter.ndim == 2]

    def input_tables(self) -> list[Tensor]:
        return [self.positions.weight]

    def masked(self, rows: Sequence[np.ndarray], picks: Sequence[np.ndarray]) -> Batch:
        inputs = np.full((len(rows), 1 + max(map(len, rows))), self.pad_id, np.int64)
        targets = np.full_like(inputs, IGNORED)
        inputs[:, 0] = self.start_id
        for number, (row, picked) in enumerate(zip(rows, picks, strict=True)):
            inputs[number, 1 : 1 + len(row)] = np.where(picked, self.mask_id, row.astype(np.int64))
            targets[number, 1 : 1 + len(row)] = np.where(picked, row.astype(np.int64), IGNORED)
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))

    def updates(self, rows: Sequence[np.ndarray], random: np.random.Generator) -> list[Batch]:
        def pick(length: int) -> np.ndarray:
            if random.random() < self.settings.suffix_share:
                return np.arange(length) >= random.integers(length)
            return scattered(length, random.uniform(self.settings.mask_rate_min, self.settings.mask_rate_max), random)

        return [self.masked(rows, [pick(len(row)) for row in rows])]

    def objective(self, batch: Batch, state: State) -> Outcome:
        objective, loss = head_loss(self.features(batch.inputs), self.embedding.weight, batch.targets)
        return Outcome(objective, {"loss": loss}, state)

    def evaluate(self, rows: Sequence[np.ndarray], numbers: Sequence[int], unigram: Tensor) -> Sums:
        """The masks follow from the rate and the row's number alone, so all runs are scored on the same ones."""
        sums = {name: unigram.new_zeros(len(EVALUATION_RATES)) for name in (*_SCORES, "targets")}
        for index, rate in enumerate(EVALUATION_RATES):
            randoms = (np.random.default_rng([EVALUATION_SEED, index, number]) for number in numbers)
            picks = [scattered(len(row), rate, random) for row, random in zip(rows, randoms, strict=True)]
            batch = self.masked(rows, picks).map(lambda tensor: tensor.to(self.device))
            scored = batch.targets != IGNORED
            for logits, targets in self.logits_in_chunks(self.features(batch.inputs)[scored], batch.targets[scored]):
                likelier = (logits > logits.gather(1, targets[:, None])).sum(1)
                sums["loss"][index] += cross_entropy(logits, targets)
                sums["accuracy"][index] += (likelier == 0).sum()
                sums["top5_accuracy"][index] += (likelier < 5).sum()
                sums["unigram_loss"][index] -= unigram[targets].sum()
                sums["unigram_accuracy"][index] += (targets == unigram.argmax()).sum()
                sums["targets"][index] += len(targets)
        return sums

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """Plain means over the three rates, and each rate's own. The loss is no likelihood, so has no perplexity."""
        by_rate = {name: sums[name] / sums["targets"] for name in _SCORES}
        metrics = {name: float(values.mean()) for name, values in by_rate.items()}
        metrics["targets"] = round(float(sums["targets"].sum()))
        for index, rate in enumerate(EVALUATION_RATES):
            metrics |= {f"mask_{rate}/{name}": float(values[index]) for name, values in by_rate.items()}
            metrics[f"mask_{rate}/targets"] = round(float(sums["targets"][index]))
        return metrics

    def fill(self, ids: list[int], sampling: Filling, random: torch.Generator, may_end: bool) -> Iterator[list[int]]:
        """The row after each pass, until no mask is left. Known tokens never change."""
        row = torch.tensor(ids)
        total = int((row == self.mask_id).sum())
        passes = min(sampling.passes, total)
        banned = self.never_sampled(self.mask_id + 1) + [self.vocabulary.end_id] * (not may_end)
        for done in range(1, passes + 1):
            masks = (row == self.mask_id).nonzero()[:, 0]
            if not len(masks):
                return
            logits = wide(self.logits(self.features(row[None].to(self.device))[0, masks])).cpu()
            logits[:, banned] = -math.inf
            proposals = choose(logits, sampling, random, seen=row.tolist())
            confidence = logits.softmax(-1).gather(1, proposals[:, None])[:, 0]
            left = min(len(masks) - 1, math.floor(total * math.cos(math.pi * done / (2 * passes))))
            count = len(masks) - (left if done < passes else 0)
            if sampling.policy == "adaptive":
                count = max(count, int((confidence >= sampling.threshold).sum()))
            by_confidence = confidence.argsort(descending=True, stable=True)
            fixed = torch.arange(count) if sampling.policy == "left_to_right" else by_confidence[:count]
            row[masks[fixed]] = proposals[fixed]
            yield row.tolist()

    def generate(self, prompt: list[int], sampling: Sampling, suffix: list[int] | None = None) -> list[int]:
        assert isinstance(sampling, Filling)
        random, end_id = torch.Generator().manual_seed(sampling.seed), self.vocabulary.end_id
        if suffix is not None:
            row = [self.start_id, *prompt, *[self.mask_id] * sampling.gap, *suffix, end_id]
            if len(row) > self.seq_len:
                raise UserError(f"Prompt, gap and suffix take {len(row)} of {self.seq_len} positions. Shorten them.")
            *_, filled = self.fill(row, sampling, random, may_end=False)
            return filled[1 + len(prompt) :][: sampling.gap]
        new: list[int] = []
        while len(new) < sampling.max_tokens:
            size = min(sampling.block, sampling.max_tokens - len(new), self.seq_len - 2)
            latest = (prompt + new)[-(self.seq_len - 1 - size) :]
            *_, filled = self.fill([self.start_id, *latest, *[self.mask_id] * size], sampling, random, may_end=True)
            new += filled[-size:]
            if sampling.stop_at_end and end_id in new:
                return new[: new.index(end_id)]
        return new
