"""The README.md of an export: what the model is, how it was trained, and how to load it.

A model folder may come from anyone, so each value from its provenance is written as a number or as inline code.
"""

import json
import re
from typing import Any

import yaml

from raylm.artifacts.leaks import LEAK_KEY
from raylm.artifacts.model_folder import PROVENANCE, had_prompts, phases
from raylm.artifacts.published import CARD, Published
from raylm.models.family import Family

ORIGINAL_CARD = "ORIGINAL_README.md"  # The name of a published model's own card in an export.

_TEMPLATE = """\
---
{metadata}---

# A {family} language model of {parameters:,} parameters

{description}
Documents end with the id {end_id}. `{provenance_file}` has the settings and package versions.

## Training

{history}

## Use

```python
{usage}
```
"""

_PLAIN_METADATA = re.compile(r"[\w./:@+-]+")
_LICENSE_LINE = re.compile(r"^(license(?:_name|_link)?): *(\S+)\s*$", re.MULTILINE)

_TRANSFORMERS_USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForCausalLM.from_pretrained(".")
prompt = tokenizer({prompt!r}, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))"""

_CHAT_USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained("."), AutoModelForCausalLM.from_pretrained(".")
messages = [{"role": "user", "content": "Hello"}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]))"""

_RWKV_USAGE = """\
import os

os.environ["RWKV_V7_ON"] = "1"
from rwkv.model import RWKV

logits, state = RWKV("model", "cpu fp32").forward([0, 1], None)"""

_USAGE_BY_LIBRARY = {"transformers": _TRANSFORMERS_USAGE, "rwkv": _RWKV_USAGE}


def model_card(
    model: Family,
    provenance: dict[str, Any],
    published: Published | None,
    library: str,
    has_chat_template: bool = False,
) -> str:
    all_phases = phases(provenance)
    history = [f"{number}. {_describe_phase(phase)}" for number, phase in enumerate(all_phases, start=1)]
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["raylm"]}
    if published:
        metadata |= _inherited_metadata(all_phases[0] if all_phases else {}, published)

    usage = _USAGE_BY_LIBRARY[library].format(prompt="The" if model.vocabulary.is_text else "0")
    return _TEMPLATE.format(
        metadata=yaml.safe_dump(metadata, sort_keys=False),
        family=model.settings.family,
        parameters=model.parameter_count(),
        description=_describe_model(all_phases, published),
        end_id=model.vocabulary.end_id,
        provenance_file=PROVENANCE,
        history="\n".join(history),
        usage=_CHAT_USAGE if has_chat_template and library == "transformers" else usage,
    )


def _inherited_metadata(first_phase: dict[str, Any], published: Published) -> dict[str, str]:
    """The original's licence, and its name if it is on the hub. A value that could hold markup is left out."""
    _, _, rest = published.files.get(CARD, "").partition("---")
    front_matter, _, _ = rest.partition("\n---")
    metadata = {key: value.strip("\"'") for key, value in _LICENSE_LINE.findall(front_matter)}
    if first_phase.get("revision"):
        metadata["base_model"] = str(first_phase.get("published_as")).partition("@")[0]
    return {key: value for key, value in metadata.items() if _PLAIN_METADATA.fullmatch(value)}


def _describe_model(all_phases: list[dict[str, Any]], published: Published | None) -> str:
    saw_chats = any(phase.get("chat_template") for phase in all_phases)
    if not any("published_as" in phase for phase in all_phases):
        if saw_chats:
            return "It was trained on chats, and has their template. It can repeat what its corpus holds."
        if any(map(had_prompts, all_phases)):
            return "It was trained to write responses to prompts, and can repeat what its corpus holds."
        return (
            "It was only pretrained: it continues its input, follows no instructions, and can repeat what its corpus "
            "holds."
        )

    if len(all_phases) == 1:
        sentences = ["It is a published model with its weights unchanged."]
    else:
        sentences = ["It is a published model that was trained further, which may have changed how it behaves."]
    sentences.append("The original's licence and limits apply.")
    if saw_chats:
        sentences.append("It has the template of the chats that it was trained on.")
    elif published and published.has_chat_template:
        sentences.append("It has the original's chat template.")
    if published and CARD in published.files:
        sentences.append(f"The original's card is [{ORIGINAL_CARD}]({ORIGINAL_CARD}).")
    return " ".join(sentences)


def _describe_phase(phase: dict[str, Any]) -> str:
    if "published_as" in phase:
        revision = f", revision {_inline_code(phase['revision'])}" if phase.get("revision") else ""
        return f"The published model {_inline_code(phase['published_as'])}{revision}."

    try:
        data = phase["settings"]["data"]
        sources = data["path"] or list(data["mixture"])
        corpus = ", ".join(map(_inline_code, [sources] if isinstance(sources, str) else sources))
        # Each of these formats takes only a number.
        loss = "" if phase["val_loss"] is None else f", to a validation loss of {phase['val_loss']:.4f}"
        leak = ""
        if phase.get(LEAK_KEY):
            leak = f" **The model leaks, so none of its losses is valid:** {_inline_code(phase[LEAK_KEY])}."
        return f"{phase['step']:,d} steps over {phase['tokens']:,.0f} tokens of {corpus}{loss}.{leak}"
    except (KeyError, TypeError, ValueError):
        return "Training of which the provenance has no readable record."


def _inline_code(value: object) -> str:
    """Anything as Markdown code. The fence is longer than any run of backticks, and JSON escapes line breaks."""
    text = str(value)
    fence = "`" * (text.count("`") + 1)
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
    return f"{fence} {escaped} {fence}"
