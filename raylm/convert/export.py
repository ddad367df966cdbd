"""A model as the ecosystem loads it, with no raylm installed. Each export is checked before it is published."""

import importlib.util
import io
import json
import os
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from raylm.artifacts.model_folder import CONFIG, PROVENANCE, WEIGHTS, ModelFolder
from raylm.convert import rwkv_layout, transformers_layout
from raylm.data import tokenizer
from raylm.data.tokenizer import Tokenizer
from raylm.errors import RaylmError, UserError
from raylm.models.family import Family
from raylm.storage import Place, to_json
from raylm.training.weights import load_model, write_tensors

POSITIONS = 64
TOLERANCE = 1e-4  # For logits up to 10. Beyond, it grows with them, as float32's own rounding does.
_PROBE = "Once upon a time,  it's 2024!\n\tİstanbul 宋词 🙂 <|endoftext|> "
_TRANSFORMERS_LAYOUTS: dict[str, Any] = {"gpt": transformers_layout.from_gpt, "moe": transformers_layout.from_moe}


def export(folder: ModelFolder, target: Place) -> float:
    """Returns the largest difference in logits between the model and its export, as its own library loads it."""
    family = folder.blueprint.settings.family
    if family not in (*_TRANSFORMERS_LAYOUTS, "rwkv7"):
        raise UserError(f"No stock class of another library can express a {family} model. Use it through raylm.load.")
    if target.exists() and (not target.is_folder() or target.children()):
        raise UserError(f"{target} exists already. Choose a new folder.")
    library = "rwkv" if family == "rwkv7" else "transformers"
    if not importlib.util.find_spec(library):
        raise UserError(f"An export is checked by loading it in {library}. Install that, or raylm's extra `export`.")
    model, used = load_model(folder).float(), folder.tokenizer()
    length = min(POSITIONS, model.context or POSITIONS)
    ids = torch.randint(used.vocabulary.size, (1, length), generator=torch.Generator().manual_seed(0))
    with target.publishing("README.md") as draft, torch.no_grad():
        ours = model(ids)[0]
        if family == "rwkv7":
            theirs = _for_rwkv(draft, model, used, ids)
        else:
            theirs = _for_transformers(draft, model, used, ids, ours.shape[-1])
        difference = float((ours - theirs).abs().max())
        if not difference <= TOLERANCE * max(1.0, float(ours.abs().max()) / 10):
            raise RaylmError(f"The export's logits in {library} are off by {difference:.2g}, so nothing was written.")
        (draft / PROVENANCE).write_bytes(to_json(folder.provenance))
        (draft / "README.md").write_text(_card(model, folder.provenance, library), encoding="utf-8")
    return difference


def _for_transformers(draft: Path, model: Family, used: Tokenizer, ids: torch.Tensor, width: int) -> torch.Tensor:
    config, weights = _TRANSFORMERS_LAYOUTS[model.settings.family](model)
    import transformers

    end_id, end = used.vocabulary.end_id, used.decode([used.vocabulary.end_id])
    markers = {"bos_token_id": end_id, "eos_token_id": end_id}
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "pad_token_id": end_id,
        "suppress_tokens": model.never_sampled(width) or None,
    }
    files = {
        CONFIG: config | markers | {"pad_token_id": None, "dtype": "float32"},
        "generation_config.json": markers | sampling,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": end,
            "model_max_length": model.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,  # As in training, text that spells a marker stays text.
            "clean_up_tokenization_spaces": False,
        },
    }
    for name, content in files.items():
        (draft / name).write_bytes(to_json(content))
    (draft / tokenizer.FILE).write_bytes(used.definition.encode())
    write_tensors(weights, draft / WEIGHTS)

    transformers.logging.disable_progress_bar()
    probe = _PROBE if used.vocabulary.is_text else "0 0"
    their_tokenizer: Any = transformers.AutoTokenizer.from_pretrained(draft)
    if their_tokenizer(probe, verbose=False).input_ids != used.backend.encode(probe).ids:
        raise RaylmError("The exported tokenizer gives other ids in transformers, so nothing was written.")
    return transformers.AutoModelForCausalLM.from_pretrained(draft).eval()(ids).logits[0]


def _for_rwkv(draft: Path, model: Any, used: Tokenizer, ids: torch.Tensor) -> torch.Tensor:
    torch.save(rwkv_layout.from_rwkv7(model), draft / "model.pth")
    if used.vocabulary.is_text:
        (draft / tokenizer.FILE).write_bytes(used.definition.encode())
    with patch.dict(os.environ, RWKV_V7_ON="1", RWKV_JIT_ON="0", RWKV_CUDA_ON="0"), redirect_stdout(io.StringIO()):
        from rwkv.model import RWKV

        return RWKV(str(draft / "model"), "cpu fp32").forward(ids[0].tolist(), None, full_output=True)[0]


_USAGE = {
    "transformers": """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForCausalLM.from_pretrained(".")
prompt = tokenizer({prompt!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))""",
    "rwkv": """import os

os.environ["RWKV_V7_ON"] = "1"
from rwkv.model import RWKV

logits, state = RWKV("model", "cpu fp32").forward([0, 1], None)""",
}


def _card(model: Family, provenance: dict[str, Any], library: str) -> str:
    phases: list[str] = []
    phase: dict[str, Any] | None = provenance
    while phase:
        phases.insert(0, _phase(phase))
        phase = phase["earlier_phase"]
    history = "\n".join(f"{number}. {text}" for number, text in enumerate(phases, 1))
    usage = _USAGE[library].format(prompt="The" if model.vocabulary.is_text else "0")
    return f"""---
library_name: {library}
pipeline_tag: text-generation
tags: [raylm]
---

# A {model.settings.family} language model of {model.parameter_count():,} parameters

It was only pretrained: it continues its input, follows no instructions, and can repeat what its corpus holds.
Documents end with the id {model.vocabulary.end_id}. `{PROVENANCE}` has the settings and package versions.

## Training

{history}

## Use

```python
{usage}
```
"""


def _phase(phase: dict[str, Any]) -> str:
    if "published_as" in phase:
        return f"The published model {_literal(phase['published_as'])}, revision {phase['revision'] or 'unknown'}."
    data = phase["settings"]["data"]
    paths = data["path"] or list(data["mixture"])
    corpus = ", ".join(_literal(Place.of(path).name) for path in ([paths] if isinstance(paths, str) else paths))
    loss = "" if phase["val_loss"] is None else f", to a validation loss of {phase['val_loss']:.4f}"
    return f"{phase['step']:,} steps over {phase['tokens']:,} tokens of {corpus}{loss}."


def _literal(text: str) -> str:
    """A name as Markdown code, whatever it holds."""
    fence = "`" * (text.count("`") + 1)
    return f"{fence} {json.dumps(text, ensure_ascii=False)[1:-1]} {fence}"
