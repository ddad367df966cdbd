"""nanoGPT's recipes for Shakespeare, as a plain loop over transformers' GPT-2. They were not tuned for time.

python -m benchmarks.nanogpt TRAIN VALIDATION DEVICE SEED
"""

import gzip
import json
import math
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

# Layers, heads, width, context, rows, steps, dropout.
RECIPES = {"cpu": (4, 4, 128, 64, 12, 2000, 0.0), "cuda": (6, 6, 384, 256, 64, 5000, 0.2)}


def read(path: str) -> str:
    content = Path(path).read_bytes()
    return (gzip.decompress(content) if path.endswith(".gz") else content).decode()


def main(train_path: str, validation_path: str, device: str, seed: str) -> None:
    layers, heads, width, context, rows, steps, dropout = RECIPES[device]
    texts = read(train_path), read(validation_path)
    ids = {character: id for id, character in enumerate(sorted(set("".join(texts))))}
    train, validation = (torch.tensor([ids[character] for character in text], device=device) for text in texts)
    torch.manual_seed(1337 + int(seed))
    sizes = {"vocab_size": len(ids), "n_positions": context, "n_embd": width, "n_layer": layers, "n_head": heads}
    dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], dropout)
    config = GPT2Config(
        **sizes, **dropouts, activation_function="gelu", use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config).to(device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.endswith("bias")  # The recipe has none; these stay zero.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == n], "weight_decay": decay} for n, decay in ((2, 0.1), (1, 0))]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=device == "cuda")
    network = torch.compile(model) if device == "cuda" else model

    def loss_of(windows: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return F.cross_entropy(network(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())

    seconds, losses = 0.0, []
    for first in range(0, steps, 250):
        model.train()
        began = time.perf_counter()
        for step in range(first, first + 250):
            cosine = (1 + math.cos(math.pi * (step - 100) / (steps - 100))) / 2
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 9e-4 * cosine
            loss = loss_of(train.unfold(0, context + 1, 1)[torch.randint(len(train) - context, (rows,))])
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for a GPU.
        seconds += time.perf_counter() - began
        if device == "cuda" or step == steps - 1:  # Only the GPU recipe overfits, and counts its best loss.
            model.eval()
            with torch.no_grad():
                windows = validation.unfold(0, context + 1, context)
                losses.append(sum(loss_of(part).item() * len(part) for part in windows.split(64)) / len(windows))
    print(json.dumps({"loss": min(losses), "train_seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
