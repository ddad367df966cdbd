"""The README.md of an export: what the model is, how it was trained, and how to load it."""

import json
from typing import Any

from raylm.artifacts.model_folder import PROVENANCE
from raylm.models.family import Family
from raylm.storage import Place

_TEMPLATE = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [raylm]
---

# A {family} language model of {parameters:,} parameters

It was only pretrained: it continues its input, follows no instructions, and can repeat what its corpus holds.
Documents end with the id {end_id}. `{provenance_file}` has the settings and package versions.

## Training

{history}

## Use

```python
{usage}
```
"""

_TRANSFORMERS_USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForCausalLM.from_pretrained(".")
prompt = tokenizer({prompt!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))"""

_RWKV_USAGE = """\
import os

os.environ["RWKV_V7_ON"] = "1"
from rwkv.model import RWKV

logits, state = RWKV("model", "cpu fp32").forward([0, 1], None)"""

_USAGE_BY_LIBRARY = {"transformers": _TRANSFORMERS_USAGE, "rwkv": _RWKV_USAGE}


def model_card(model: Family, provenance: dict[str, Any], library: str) -> str:
    history = [f"{number}. {_describe_phase(phase)}" for number, phase in enumerate(_phases(provenance), start=1)]
    prompt = "The" if model.vocabulary.is_text else "0"
    return _TEMPLATE.format(
        library=library,
        family=model.settings.family,
        parameters=model.parameter_count(),
        end_id=model.vocabulary.end_id,
        provenance_file=PROVENANCE,
        history="\n".join(history),
        usage=_USAGE_BY_LIBRARY[library].format(prompt=prompt),
    )


def _phases(provenance: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The provenance of each run that these weights went through, with the earliest first."""
    if not provenance:
        return []
    return [*_phases(provenance["earlier_phase"]), provenance]


def _describe_phase(phase: dict[str, Any]) -> str:
    if "published_as" in phase:
        return f"The published model {_inline_code(phase['published_as'])}, revision {phase['revision'] or 'unknown'}."

    data = phase["settings"]["data"]
    sources = data["path"] or list(data["mixture"])
    if isinstance(sources, str):
        sources = [sources]
    corpus = ", ".join(_inline_code(Place.of(source).name) for source in sources)
    loss = "" if phase["val_loss"] is None else f", to a validation loss of {phase['val_loss']:.4f}"
    return f"{phase['step']:,} steps over {phase['tokens']:,} tokens of {corpus}{loss}."


def _inline_code(text: str) -> str:
    """Any text as Markdown code. The fence is longer than any run of backticks, and JSON escapes line breaks."""
    fence = "`" * (text.count("`") + 1)
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return f"{fence} {escaped} {fence}"
