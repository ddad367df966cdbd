"""Measures whole training steps of `gpt` against litgpt's model of the same shape, both compiled.

litgpt runs in two ways. "As shipped" follows its pretrain.py. "Tuned" also compiles the loss together with the model,
and uses the fused AdamW. raylm is compared with each, and the headline figure is against whichever is faster.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from litgpt.config import Config as LitConfig
from litgpt.model import GPT as LitGPT
from litgpt.utils import chunked_cross_entropy
from torch import Tensor

from benchmarks.measure import Bench, alternate, show, show_ratio
from raylm.models.blueprint import Blueprint
from raylm.ops.trials import synchronize
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup
from raylm.training.speed import WARMUP_STEPS, RandomSteps
from raylm.vocabulary import Vocabulary

VOCAB_SIZES = (8192, 50304)
SHAPES = {
    "cpu": {"width": 256, "layers": 4, "heads": 4, "mlp_width": 768},
    "cuda": {"width": 768, "layers": 12, "heads": 12, "mlp_width": 2048},
}
BATCHES = {"cpu": (8, 256), "cuda": (32, 1024)}  # Sequences, and tokens in each.
LITGPT_LR = 1e-5  # The learning rate does not affect the speed.


def run(bench: Bench) -> None:
    device = hardware.local_device(bench.device)
    with hardware.torch_settings(device, threads=1):
        for vocab_size in VOCAB_SIZES:
            torch.compiler.reset()  # Otherwise the second size would be compiled with dynamic shapes.
            _compare(bench, device, vocab_size)


def make_steps(device: torch.device, vocab_size: int) -> dict[str, Callable[[], object]]:
    batch_size, seq_len = BATCHES[device.type]
    config = Config.checked(
        {
            "model": {"style": "llama", "tied": False, **SHAPES[device.type]},
            "data": {"seq_len": seq_len},
            "train": {"batch_size": batch_size, "compile": True},
        }
    )
    blueprint = Blueprint(config.model, Vocabulary(vocab_size, vocab_size - 1), seq_len)
    ours = RandomSteps(config, blueprint, ProcessGroup(device))
    return {
        "litgpt as shipped": _litgpt_step(ours, vocab_size, is_tuned=False),
        "litgpt tuned": _litgpt_step(ours, vocab_size, is_tuned=True),
        "raylm": ours.step,
    }


def _compare(bench: Bench, device: torch.device, vocab_size: int) -> None:
    timed = {name: partial(_seconds, step, device) for name, step in make_steps(device, vocab_size).items()}
    alternate(timed, WARMUP_STEPS)
    seconds = alternate(timed, 2 * bench.repeats + 1)

    batch_size, seq_len = BATCHES[device.type]
    for name, times in seconds.items():
        show(f"{vocab_size} ids, {name}, tokens/s", [batch_size * seq_len / time for time in times], ",.0f")
    for name in ("litgpt as shipped", "litgpt tuned"):
        show_ratio(f"{vocab_size} ids, raylm against {name}", seconds[name], seconds["raylm"])


def _seconds(step: Callable[[], object], device: torch.device, round_number: int) -> float:
    start = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - start


def _litgpt_step(ours: RandomSteps, vocab_size: int, *, is_tuned: bool) -> Callable[[], None]:
    device = ours.train_step.device
    shape = SHAPES[device.type]
    batch_size, seq_len = BATCHES[device.type]
    config = LitConfig(
        block_size=seq_len,
        vocab_size=vocab_size,
        padded_vocab_size=vocab_size,
        n_layer=shape["layers"],
        n_head=shape["heads"],
        n_embd=shape["width"],
        intermediate_size=shape["mlp_width"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = LitGPT(config).to(device)
    assert sum(parameter.numel() for parameter in model.parameters()) == ours.train_step.model.parameter_count()
    optimizer = torch.optim.AdamW(model.parameters(), LITGPT_LR, fused=is_tuned or device.type == "cuda")
    compiled_model = torch.compile(model)

    def shipped_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return chunked_cross_entropy(compiled_model(inputs), targets)

    @torch.compile
    def tuned_loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    def step() -> None:
        ids = torch.randint(vocab_size, (batch_size, seq_len + 1), device=device)
        with hardware.autocast(device, ours.train_step.precision):
            loss = (tuned_loss if is_tuned else shipped_loss)(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), ours.config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    return step
