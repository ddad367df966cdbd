"""Measures each family's tokens per second against a baseline, on one thread and in float32, and each family's MFU.

The baseline of `gpt` and `moe` is the same architecture in transformers. That of `rwkv7` is raylm's own model with the
plain twins of its fast paths, and that of `srcn` is the method of the original implementation.
"""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from benchmarks import srcn_baseline
from benchmarks.measure import Bench, alternate, show, show_ratio
from raylm.convert import transformers_layout
from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch, Family
from raylm.ops import dispatch
from raylm.ops.wkv import wkv, wkv_plain
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup
from raylm.training.parallelize import Parallel
from raylm.training.speed import measure_speed
from raylm.training.step import TrainStep
from raylm.vocabulary import Vocabulary

VOCAB_SIZE = 8192
BATCH_SIZE = 8
SEQ_LEN = 256
WIDTHS = (128, 256)  # Of `gpt` and `moe`.

RWKV7_SETTINGS = {"family": "rwkv7", "width": 128, "layers": 5}
RWKV7_HEADS = 2  # These two follow from that width and the default head size.
RWKV7_HEAD_SIZE = 64
RWKV7_MAX_DECAY_RATE = math.exp(-0.5)  # RWKV-7 keeps the logarithm of each decay between minus this and zero.

CHAR_VOCAB_SIZE = 100  # For `srcn`, and for any recipe that takes the size of its vocabulary from the data.
SRCN_BATCH_SIZE = 16
SRCN_SEQ_LEN = 32  # One window.
SRCN_SIZES = [
    {"neurons": 64, "width": 512, "columns": 16, "partners": 4, "mlp_width": 256},
    {"neurons": 64, "width": 512, "columns": 32, "partners": 8, "mlp_width": 512},
]

CPU_RECIPES = ["gpt-tiny", "moe-tiny", "denoiser-tiny", "rwkv7-tiny", "srcn-tiny"]
GPU_RECIPES = ["gpt-124m", "gpt-1b", "moe-128m-h100", "denoiser-full", "rwkv7-full", "srcn-full"]

# The learning rates are small, so that the weights hardly change from one round to the next.
LR_SCALE = 0.01
TRANSFORMERS_LR = 1e-5

Work = Callable[[], Any]


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    for width in WIDTHS:
        _compare_with_transformers(bench, _gpt_settings(width), transformers_layout.from_gpt)
        _compare_with_transformers(bench, _moe_settings(width), transformers_layout.from_moe)
    _compare_rwkv7_recurrence(bench)
    _compare_rwkv7_model(bench)
    for sizes in SRCN_SIZES:
        _compare_srcn(bench, sizes)
    recipe_names = CPU_RECIPES if bench.device == "cpu" else GPU_RECIPES
    for name in recipe_names:
        _show_mfu(bench, name)

    torch.set_num_threads(threads)


def _gpt_settings(width: int) -> dict[str, Any]:
    return {"family": "gpt", "style": "llama", "width": width, "layers": 4, "heads": 4, "mlp_width": 3 * width}


def _moe_settings(width: int) -> dict[str, Any]:
    return {
        "family": "moe",
        "width": width,
        "layers": 4,
        "dense_layers": 1,
        "heads": 4,
        "mlp_width": 3 * width,
        "experts": 8,
        "expert_width": width // 2,
        "kv_rank": width // 4,
        "plain_head_size": width // 8,
        "value_head_size": width // 8,
        "rotary_head_size": width // 16,
        # transformers' DeepseekV3 has neither expert rotation nor a balance loss.
        "rotation_steps": 0,
        "balance_weight": 0,
    }


def _compare_with_transformers(bench: Bench, settings: dict[str, Any], to_layout: Callable[[Any], Any]) -> None:
    """Time whole steps: the forward pass, the backward pass and AdamW."""
    config = _config(model=settings, train={"batch_size": BATCH_SIZE, "precision": "fp32"}, optim={"clip": 0})
    model = _build_model(config, VOCAB_SIZE, SEQ_LEN)

    # The export's layout starts with the configuration of the same architecture in transformers.
    baseline_config = transformers.AutoConfig.for_model(**to_layout(model)[0])
    baseline = transformers.AutoModelForCausalLM.from_config(baseline_config).to(bench.device)
    baseline_optimizer = torch.optim.AdamW(baseline.parameters(), lr=TRANSFORMERS_LR)
    train_step = TrainStep(Parallel(model, config, ProcessGroup(hardware.local_device(bench.device))))

    sequences = np.random.default_rng(0).integers(VOCAB_SIZE, size=(BATCH_SIZE, SEQ_LEN + 1))
    ids = torch.tensor(sequences[:, :-1], device=bench.device)

    def baseline_step() -> None:
        baseline(ids, labels=ids, use_cache=False).loss.backward()
        baseline_optimizer.step()
        baseline_optimizer.zero_grad()

    variants: dict[str, Work] = {
        type(baseline).__name__: baseline_step,
        "raylm": partial(_take_step, train_step, list(sequences)),
    }
    _compare(bench, f"{settings['family']}, width {settings['width']}", variants, tokens=BATCH_SIZE * SEQ_LEN)


def _compare_rwkv7_recurrence(bench: Bench) -> None:
    """Time the forward and backward passes of the recurrence alone, on random inputs in the ranges of the model's."""

    def normal() -> torch.Tensor:
        return torch.randn(BATCH_SIZE, SEQ_LEN, RWKV7_HEADS, RWKV7_HEAD_SIZE, device=bench.device)

    removal_key = F.normalize(normal(), dim=-1)
    inputs = {
        "r": normal(),
        "log_decay": -RWKV7_MAX_DECAY_RATE * normal().sigmoid(),
        "k": normal(),
        "v": normal(),
        "a": -removal_key,
        "b": removal_key * normal().sigmoid(),
    }
    for tensor in inputs.values():
        tensor.requires_grad_()

    def forward_and_backward(recurrence: Callable[..., Any]) -> None:
        output, _ = recurrence(**inputs)
        output.square().sum().backward()

    variants = {
        "per-token loop": partial(forward_and_backward, wkv_plain),
        "chunked": partial(forward_and_backward, wkv),
    }
    _compare(bench, "rwkv7 recurrence", variants, tokens=BATCH_SIZE * SEQ_LEN)


def _compare_rwkv7_model(bench: Bench) -> None:
    """Time the forward and backward passes of the whole model, with and without its fast paths."""
    # The vocabulary is a codec's ids and the end token.
    model = _build_model(_config(model=RWKV7_SETTINGS), VOCAB_SIZE + 1, SEQ_LEN).to(bench.device)
    batch = _random_batch(VOCAB_SIZE, BATCH_SIZE, SEQ_LEN, bench.device)

    def with_plain_twins() -> None:
        with dispatch.twins_only():
            _forward_and_backward(model, batch)

    variants: dict[str, Work] = {
        "per-token loop and plain loss": with_plain_twins,
        "raylm": partial(_forward_and_backward, model, batch),
    }
    _compare(bench, "rwkv7 whole model", variants, tokens=BATCH_SIZE * SEQ_LEN)


def _compare_srcn(bench: Bench, sizes: dict[str, int]) -> None:
    """Time the forward and backward passes of one window."""
    config = _config(model={"family": "srcn", **sizes})
    eager = _build_model(config, CHAR_VOCAB_SIZE, SEQ_LEN).to(bench.device)
    compiled = _build_model(config, CHAR_VOCAB_SIZE, SEQ_LEN).to(bench.device)
    compiled.accelerate(compile=True, recompute=False)
    batch = _random_batch(CHAR_VOCAB_SIZE, SRCN_BATCH_SIZE, SRCN_SEQ_LEN, bench.device)

    variants = {
        "the original's method": partial(srcn_baseline.forward_and_backward, eager, batch),
        "eager": partial(_forward_and_backward, eager, batch),
        "compiled": partial(_forward_and_backward, compiled, batch),
    }
    _compare(bench, f"srcn, {sizes['columns']} columns", variants, tokens=SRCN_BATCH_SIZE * SRCN_SEQ_LEN)


def _show_mfu(bench: Bench, recipe_name: str) -> None:
    """Time the recipe's whole steps on random token ids, with its fast paths and with their twins."""
    config = recipe.load(recipe_name)
    vocab_size = config.data.vocab_size or CHAR_VOCAB_SIZE
    blueprint = Blueprint(config.model, Vocabulary(size=vocab_size, end_id=vocab_size - 1), config.data.seq_len)
    device = hardware.local_device(bench.device)
    with hardware.torch_settings(device, threads=None):
        fast = measure_speed(config, blueprint, ProcessGroup(device))
        try:
            with dispatch.twins_only():
                plain = measure_speed(config, blueprint, ProcessGroup(device))
            comparison = f"{fast.tokens_per_s / plain.tokens_per_s:.1f} times as fast as with the twins"
        except torch.OutOfMemoryError:
            comparison = "the twins do not fit the device"
    print(f"{recipe_name}: {fast.mfu:.0%} MFU, {comparison}", flush=True)


def _config(**sections: Mapping[str, Any]) -> Config:
    return Config.model_validate(sections)


def _build_model(config: Config, vocab_size: int, seq_len: int) -> Any:
    vocabulary = Vocabulary(size=vocab_size, end_id=vocab_size - 1)
    return Blueprint(config.model, vocabulary, seq_len).build()


def _random_batch(vocab_size: int, batch_size: int, seq_len: int, device: str) -> Batch:
    ids = torch.randint(vocab_size, (batch_size, seq_len + 1), device=device)
    return Batch(inputs=ids[:, :-1], targets=ids[:, 1:])


def _forward_and_backward(model: Family, batch: Batch) -> None:
    state = model.initial_state(len(batch.inputs))
    model.objective(batch, state).objective.backward()


def _take_step(train_step: TrainStep, sequences: list[np.ndarray]) -> None:
    updates = train_step.load(sequences, step=0)
    train_step.step(updates, step=0, lr_scale=LR_SCALE)


def _seconds(work: Work) -> float:
    started_at = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started_at


def _compare(bench: Bench, label: str, variants: Mapping[str, Work], tokens: int) -> None:
    """Print the speed of the first variant, which is the baseline, and each other variant's speed-up over it."""

    def timed(work: Work, round_number: int) -> float:
        return _seconds(work)

    timed_variants = {name: partial(timed, work) for name, work in variants.items()}
    alternate(timed_variants, rounds=1)  # A warm-up, which also compiles.
    # These rounds are short, so there are more of them than in the other benchmarks.
    seconds = alternate(timed_variants, rounds=2 * bench.repeats + 1)

    baseline, *others = variants
    show(f"{label}: {baseline}, tokens/s", [tokens / duration for duration in seconds[baseline]], ",.0f")
    for name in others:
        show_ratio(f"{label}: {name}, times as fast", seconds[baseline], seconds[name])
