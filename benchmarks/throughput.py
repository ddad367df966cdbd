"""Tokens a second of each family against its baseline, on one thread in float32."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import Bench, alternate, show, show_ratio
from raylm.convert import transformers_layout
from raylm.models import rwkv7
from raylm.models.blueprint import Blueprint
from raylm.models.family import Batch
from raylm.ops import cross_entropy, spiking, squared_relu, wkv
from raylm.settings import recipe
from raylm.settings.config import Config
from raylm.training import hardware
from raylm.training.distributed import ProcessGroup
from raylm.training.step import TrainStep
from raylm.vocabulary import Vocabulary

VOCABULARY, ROWS, LENGTH = 8192, 8, 256
Work = Callable[[], Any]


def run(bench: Bench) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for width in (128, 256):
        common = {"width": width, "layers": 4, "heads": 4, "mlp_width": 3 * width}
        _against_transformers(bench, {"family": "gpt", "style": "llama", **common}, transformers_layout.from_gpt)
        moe = {"family": "moe", "dense_layers": 1, "experts": 8, "expert_width": width // 2, "kv_rank": width // 4}
        moe |= {"plain_head_size": width // 8, "value_head_size": width // 8, "rotary_head_size": width // 16}
        _against_transformers(
            bench, moe | common | {"rotation_steps": 0, "balance_weight": 0}, transformers_layout.from_moe
        )
    _rwkv7(bench)
    _srcn(bench, columns=16, partners=4, mlp_width=256)
    _srcn(bench, columns=32, partners=8, mlp_width=512)
    for family in ("gpt", "moe", "denoiser", "rwkv7", "srcn"):
        _utilisation(bench, family)
    torch.set_num_threads(threads)


def _seconds(work: Work, _: int = 0) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def _compare(bench: Bench, label: str, tokens: int, variants: Mapping[str, Work]) -> None:
    """The first variant is the baseline."""
    timed = {name: partial(_seconds, work) for name, work in variants.items()}
    alternate(timed, 1)
    (name, baseline), *others = alternate(timed, 2 * bench.repeats + 1).items()
    show(f"{label}: {name}, tokens/s", [tokens / seconds for seconds in baseline], ",.0f")
    for name, seconds in others:
        show_ratio(f"{label}: {name}, times as fast", baseline, seconds)


def _build(settings: dict[str, Any], size: int, device: str) -> Any:
    return Blueprint(Config(model=settings).model, Vocabulary(size, size - 1), LENGTH).build().to(device)


def _against_transformers(bench: Bench, settings: dict[str, Any], layout: Any) -> None:
    """Whole steps: forward, backward and AdamW."""
    config = Config(model=settings, train={"batch_size": ROWS, "precision": "fp32"}, optim={"clip": 0})
    ours = _build(settings, VOCABULARY, "cpu")
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**layout(ours)[0]))
    optimizer = torch.optim.AdamW(theirs.to(bench.device).parameters(), 1e-5)
    learner = TrainStep(ours, config, ProcessGroup(hardware.local_device(bench.device)))
    rows = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, LENGTH + 1))
    ids = torch.tensor(rows[:, :-1], device=bench.device)

    def their_step() -> None:
        theirs(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    variants = {type(theirs).__name__: their_step, "raylm": lambda: learner.step(learner.load(list(rows), 0), 0, 0.01)}
    _compare(bench, f"{settings['family']}, width {settings['width']}", ROWS * LENGTH, variants)


def _rwkv7(bench: Bench) -> None:
    """Forward and backward."""
    r, w, k, v, key, rate = torch.randn(6, ROWS, LENGTH, 2, 64, device=bench.device)
    key = F.normalize(key, dim=-1)
    inputs = [it.requires_grad_() for it in (r, -math.exp(-0.5) * w.sigmoid(), k, v, -key, key * rate.sigmoid())]
    forms = {"per-token loop": wkv.wkv_plain, "chunked": wkv.wkv}
    variants = {name: lambda form=form: form(*inputs)[0].square().sum().backward() for name, form in forms.items()}
    _compare(bench, "rwkv7 recurrence", ROWS * LENGTH, variants)

    model = _build({"family": "rwkv7", "width": 128, "layers": 5}, VOCABULARY + 1, bench.device)
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), device=bench.device)

    def whole(**twins: Any) -> None:
        with ExitStack() as stack:
            for name, twin in twins.items():
                stack.enter_context(patch.object(rwkv7, name, twin))
            model.objective(Batch(ids[:, :-1], ids[:, 1:]), {}).objective.backward()

    plain = {"wkv": wkv.wkv_plain, "head_loss": cross_entropy.head_loss_plain}
    plain["squared_relu"] = squared_relu.squared_relu_plain
    variants = {"per-token loop and plain loss": partial(whole, **plain), "raylm": whole}
    _compare(bench, "rwkv7 whole model", ROWS * LENGTH, variants)


def _srcn(bench: Bench, **sizes: int) -> None:
    """Forward and backward of one window of 16 rows."""
    settings = {"family": "srcn", "neurons": 64, "width": 512, **sizes}
    eager, compiled = _build(settings, 100, bench.device), _build(settings, 100, bench.device)
    compiled.accelerate(compile=True, recompute=False)
    ids = torch.randint(100, (16, 33), device=bench.device)
    batch = Batch(ids[:, :-1], ids[:, 1:])

    def ours(model: Any) -> None:
        model.objective(batch, model.initial_state(16)).objective.backward()

    variants = {"the original's way": partial(_srcn_as_original, eager, batch)}
    variants |= {"eager": partial(ours, eager), "compiled": partial(ours, compiled)}
    _compare(bench, f"srcn, {sizes['columns']} columns", 16 * 32, variants)


def _srcn_as_original(model: Any, batch: Batch) -> None:
    """Each token is recomputed, projects its embedding at every sub-step, and has a number read back."""
    threshold, substeps = model.initial_state(len(batch.inputs))["threshold"], model.settings.substeps

    def token(ids: torch.Tensor, position: int, synapses: torch.Tensor, trace: torch.Tensor, *state: Any) -> Any:
        neurons, traces = spiking.Neurons(*state), []
        for substep in range(substeps):
            phases = model.phases(model.embedding(ids)).view_as(threshold)
            neurons = spiking.substep_plain(neurons, synapses, phases, substeps * position + substep)
            trace = 2 / 3 * trace + neurons.spikes[:, model.first_motor :].flatten(1)
            traces.append(trace)
        return model.head(torch.stack(traces).mean(0)), trace, *neurons

    state = [
        torch.zeros_like(threshold[:, model.first_motor :]).flatten(1),
        *[torch.zeros_like(threshold)] * 4,
        threshold,
    ]
    synapses, total = model.synapses(), torch.zeros((), device=threshold.device)
    for position, (ids, targets) in enumerate(zip(batch.inputs.T, batch.targets.T, strict=True)):
        logits, *state = checkpoint(token, ids, position, synapses, *state, use_reentrant=False)
        total = total + F.cross_entropy(logits, targets)
        total.item()
    total.backward()


def _utilisation(bench: Bench, family: str) -> None:
    """Of whole steps on random rows: the tiny recipe on a CPU, one micro-batch of the full-size one on a GPU."""
    name = f"{family}-tiny" if bench.device == "cpu" else "gpt-124m" if family == "gpt" else f"{family}-full"
    config = recipe.load(name)
    config = recipe.load(config, {"train.batch_size": config.train.micro_batch_size or config.train.batch_size})
    size, length = config.data.vocab_size or 100, config.data.seq_len
    model = Blueprint(config.model, Vocabulary(size, size - 1), length).build()
    learner = TrainStep(model, config, ProcessGroup(hardware.local_device(bench.device)))
    rows = list(np.random.default_rng(0).integers(size, size=(config.train.batch_size, length - 1)))
    seconds = [_seconds(lambda: learner.step(learner.load(rows, 0), 0, 0.01)) for _ in range(2 + bench.repeats)][2:]
    flops = model.flops_per_token() * len(rows) * (length - 2)
    peak = hardware.peak_flops(learner.process_group.device, learner.precision)
    show(f"{name}: utilisation", [flops / it / peak for it in seconds], ".0%")
