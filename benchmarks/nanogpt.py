"""The baseline of `time_to_loss`: nanoGPT's recipes for Shakespeare, as a plain loop over transformers' GPT-2.

    python -m benchmarks.nanogpt TRAIN VALIDATION DEVICE SEED

It prints the validation loss and the seconds of training as JSON. All hyperparameters are those of karpathy/nanoGPT,
which were not tuned for time.
"""

import gzip
import json
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel


class Recipe(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    steps: int
    dropout: float


RECIPES = {
    "cpu": Recipe(layers=4, heads=4, width=128, context=64, batch_size=12, steps=2000, dropout=0.0),
    "cuda": Recipe(layers=6, heads=6, width=384, context=256, batch_size=64, steps=5000, dropout=0.2),
}
BASE_SEED = 1337
PEAK_LR = 1e-3
FINAL_LR = 1e-4
WARMUP_STEPS = 100
BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
EVAL_EVERY = 250
EVAL_BATCH_SIZE = 64

Network = Callable[[Tensor], Any]  # The model, compiled or not.


def read_text(path: str) -> str:
    content = Path(path).read_bytes()
    if path.endswith(".gz"):
        content = gzip.decompress(content)
    return content.decode()


def build_model(recipe: Recipe, vocab_size: int) -> nn.Module:
    config = GPT2Config(
        vocab_size=vocab_size,
        n_positions=recipe.context,
        n_embd=recipe.width,
        n_layer=recipe.layers,
        n_head=recipe.heads,
        embd_pdrop=recipe.dropout,
        attn_pdrop=recipe.dropout,
        resid_pdrop=recipe.dropout,
        activation_function="gelu",
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    # nanoGPT's model has no biases. transformers' class always has them, so they are frozen at zero.
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.endswith("bias")
    return model


def build_optimizer(parameters: list[nn.Parameter], device: str) -> torch.optim.AdamW:
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    vectors = [parameter for parameter in parameters if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, betas=BETAS, fused=device == "cuda")


def learning_rate(step: int, steps: int) -> float:
    """A linear warm-up, followed by a cosine decay."""
    if step < WARMUP_STEPS:
        return PEAK_LR * (step + 1) / (WARMUP_STEPS + 1)
    cosine = (1 + math.cos(math.pi * (step - WARMUP_STEPS) / (steps - WARMUP_STEPS))) / 2
    return FINAL_LR + (PEAK_LR - FINAL_LR) * cosine


def mean_loss(network: Network, sequences: Tensor) -> Tensor:
    """Return the next-token loss on sequences of shape [batch, context + 1]."""
    with torch.autocast(sequences.device.type, torch.bfloat16, enabled=sequences.is_cuda):
        logits = network(sequences[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


@torch.no_grad()
def validation_loss(network: Network, ids: Tensor, context: int) -> float:
    """Score the whole text, in consecutive sequences."""
    sequences = ids.unfold(0, context + 1, context)
    total = sum(mean_loss(network, batch).item() * len(batch) for batch in sequences.split(EVAL_BATCH_SIZE))
    return total / len(sequences)


def main(train_path: str, validation_path: str, device: str, seed: str) -> None:
    recipe = RECIPES[device]
    train_text = read_text(train_path)
    validation_text = read_text(validation_path)
    characters = sorted(set(train_text + validation_text))
    id_of = {character: index for index, character in enumerate(characters)}
    train_ids = torch.tensor([id_of[character] for character in train_text], device=device)
    validation_ids = torch.tensor([id_of[character] for character in validation_text], device=device)
    train_sequences = train_ids.unfold(0, recipe.context + 1, 1)  # A view, with one sequence for each offset.

    torch.manual_seed(BASE_SEED + int(seed))
    model = build_model(recipe, vocab_size=len(characters)).to(device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = build_optimizer(parameters, device)
    network = torch.compile(model) if device == "cuda" else model

    train_seconds = 0.0
    validation_losses = []
    for first_step in range(0, recipe.steps, EVAL_EVERY):
        end_step = first_step + EVAL_EVERY
        model.train()
        started_at = time.perf_counter()
        for step in range(first_step, end_step):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, recipe.steps)
            offsets = torch.randint(len(train_sequences), (recipe.batch_size,))
            loss = mean_loss(network, train_sequences[offsets])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # On a GPU, this waits for the queued steps, so that they are timed.
        train_seconds += time.perf_counter() - started_at

        # The GPU recipe overfits, so its result is its best loss. The CPU recipe is scored only at the end.
        if device == "cuda" or end_step == recipe.steps:
            model.eval()
            validation_losses.append(validation_loss(network, validation_ids, recipe.context))

    print(json.dumps({"loss": min(validation_losses), "train_seconds": train_seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
