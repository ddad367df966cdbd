"""`raylm export`: writing a model so that transformers or the rwkv package loads it without raylm.

An export is written to a temporary folder and loaded in its library. It is published only if it gives raylm's logits.
Both libraries are optional, so neither is imported at the top.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from raylm.artifacts.model_folder import CONFIG, PROVENANCE, WEIGHTS, ModelFolder
from raylm.artifacts.published import CARD, CHAT_TEMPLATE
from raylm.convert import destination, rwkv_layout, transformers_files, transformers_layout
from raylm.convert.local_paths import without_local_paths
from raylm.convert.model_card import model_card
from raylm.data.chat_template import ChatTemplate
from raylm.data.example_encoding import chat_prompt_ids
from raylm.data.messages import parse_messages
from raylm.data.tokenizer import FILE as TOKENIZER_FILE
from raylm.data.tokenizer import Tokenizer
from raylm.errors import RaylmError, UserError
from raylm.models.family import Family
from raylm.storage import Place, to_json
from raylm.terminal import warn
from raylm.training.weights import load_model, write_tensors

RWKV_WEIGHTS = "model.pth"
CHECKED_POSITIONS = 64
TOLERANCE = 1e-4
TYPICAL_MAX_LOGIT = 10.0  # Above this, the tolerance grows with the logits, as float32's rounding error does.

# Tokenizers tend to disagree on repeated spaces, digits, non-Latin scripts, and text that spells a special token.
_TOKENIZER_PROBE = "Once upon a time,  it's 2024!\n\tİstanbul 宋词 🙂 <|endoftext|> "
_CHAT_PROBE = [
    {"role": "user", "content": "Who is there?"},
    {"role": "assistant", "content": "It is me."},
    {"role": "user", "content": "And who are you?"},
]

_FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_TRANSFORMERS_LAYOUTS: dict[str, Callable[[Any], transformers_layout.ConfigAndWeights]] = {
    "gpt": transformers_layout.from_gpt,
    "moe": transformers_layout.from_moe,
}

# The rwkv package reads these once, when it is imported. They select RWKV-7 in plain PyTorch.
_RWKV_ENVIRONMENT = {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}
_RWKV_SCRIPT = """
import json, sys
import torch
from rwkv.model import RWKV

model_path, token_ids, logits_file = sys.argv[1:]
logits, _ = RWKV(model_path, "cpu fp32").forward(json.loads(token_ids), None, full_output=True)
torch.save(logits, logits_file)
"""


def export(folder: ModelFolder, target: Place) -> float:
    """Write the export, and return the largest difference between its logits in its library and those in raylm."""
    own_parts = " and ".join(f"model.{key}" for key in folder.blueprint.part_sources)
    if own_parts:
        raise UserError(f"No stock class of another library has your {own_parts}. Use the model through raylm.load.")
    if folder.blueprint.vocabulary.codec:
        raise UserError(
            "No stock class of another library reads this model's transcripts or keeps to its codec's frames. "
            "Use the model through raylm.load."
        )
    library = _library_for(folder.blueprint.settings.family)
    destination.check_is_free(target)
    if not importlib.util.find_spec(library):
        raise UserError(
            f"An export is checked by loading it in {library}. Install it with pip install 'raylm[export]'."
        )

    model = load_model(folder).float()
    masks_documents = getattr(model.settings, "mask_documents", None)
    if masks_documents:  # The library's model does not mask, so it is compared with one that does not either.
        model.settings = model.settings.model_copy(update={"mask_documents": None})
    tokenizer = folder.tokenizer()
    published = folder.published
    provenance = without_local_paths(folder.provenance)
    length = min(CHECKED_POSITIONS, model.context or CHECKED_POSITIONS)
    token_ids = torch.randint(tokenizer.vocabulary.size, (1, length), generator=torch.Generator().manual_seed(0))

    with destination.filling(target, seal=RWKV_WEIGHTS if library == "rwkv" else CONFIG) as draft, torch.no_grad():
        our_logits = model(token_ids)[0]  # [length, padded vocabulary]
        if library == "rwkv":
            _write_for_rwkv(draft, model, tokenizer)
            their_logits = _logits_in_rwkv(draft, token_ids)
        else:
            _write_for_transformers(draft, model, tokenizer, folder, padded_vocab_size=our_logits.shape[-1])
            their_logits = _logits_in_transformers(draft, token_ids)
            _check_tokenizer_in_transformers(draft, tokenizer, folder)
        difference = _check_logits(our_logits, their_logits, library)

        (draft / PROVENANCE).write_bytes(to_json(provenance))
        card = model_card(model, provenance, published, library, has_chat_template=folder.chat_template is not None)
        (draft / CARD).write_text(card, encoding="utf-8")

    if masks_documents:
        warn(f"{library} cannot apply model.mask_documents, so give the export one document at a time.")
    return difference


def _library_for(family: str) -> str:
    if family in _TRANSFORMERS_LAYOUTS:
        return "transformers"
    if family == "rwkv7":
        return "rwkv"
    raise UserError(f"No stock class of another library can express a {family} model. Use it through raylm.load.")


def _check_logits(ours: torch.Tensor, theirs: torch.Tensor, library: str) -> float:
    difference = float((ours - theirs).abs().max())
    tolerance = TOLERANCE * max(1.0, float(ours.abs().max()) / TYPICAL_MAX_LOGIT)
    if not difference <= tolerance:  # Written this way, the check also fails for NaN.
        raise RaylmError(f"The export's logits in {library} are off by {difference:.2g}, so nothing was written.")
    return difference


def _write_for_transformers(
    draft: Path, model: Family, tokenizer: Tokenizer, folder: ModelFolder, padded_vocab_size: int
) -> None:
    config, weights = _TRANSFORMERS_LAYOUTS[model.settings.family](model)
    if folder.published:
        original_dtype = _FLOAT_TYPES.get(str(folder.provenance.get("dtype")))  # Only an import has this key.
        if original_dtype:
            weights = {name: tensor.to(original_dtype) for name, tensor in weights.items()}
        files = transformers_files.of_published(folder.published, is_float32=original_dtype is None)
    else:
        files = transformers_files.of_trained(config, model, tokenizer, padded_vocab_size)
    new_template = _new_template(folder)
    if new_template:
        files = transformers_files.with_chat_template(files, new_template, tokenizer)

    for name, content in files.items():
        (draft / name).parent.mkdir(exist_ok=True)
        (draft / name).write_bytes(content)
    write_tensors(weights, draft / WEIGHTS)


def _new_template(folder: ModelFolder) -> ChatTemplate | None:
    """The template that the model was trained with, unless a published model's own files hold it already."""
    published = folder.published
    return None if published and published.chat_template == folder.trained_template else folder.trained_template


def _check_tokenizer_in_transformers(draft: Path, tokenizer: Tokenizer, folder: ModelFolder) -> None:
    their_tokenizer = _load_in_transformers("AutoTokenizer", draft)
    new_template = _new_template(folder)
    if new_template:
        our_ids = chat_prompt_ids(parse_messages(_CHAT_PROBE), tokenizer)
        if their_tokenizer.apply_chat_template(_CHAT_PROBE, add_generation_prompt=True).input_ids != our_ids:
            raise RaylmError(
                "The exported chat template gives other token ids in transformers, so nothing was written."
            )
    if folder.published:
        return  # These are the original files, so it is enough that they load.
    options = {"split_special_tokens": True} if new_template else {}
    probe = _TOKENIZER_PROBE if tokenizer.vocabulary.is_text else "0 0"
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    if their_tokenizer(probe, verbose=False, **options).input_ids != start + tokenizer.backend.encode(probe).ids:
        raise RaylmError("The exported tokenizer gives other token ids in transformers, so nothing was written.")


def _logits_in_transformers(folder: Path, token_ids: torch.Tensor) -> torch.Tensor:
    # A published config may ask for an attention kernel that this machine lacks, or that would be downloaded.
    their_model = _load_in_transformers("AutoModelForCausalLM", folder, dtype=torch.float32, attn_implementation="sdpa")
    return their_model.eval()(token_ids).logits[0]


def _load_in_transformers(class_name: str, folder: Path, **options: Any) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False, **options)
    except Exception as error:  # It raises many types for a published model's files, which raylm only passes on.
        raise RaylmError(f"transformers could not load the export, so nothing was written. {error}") from error


def _write_for_rwkv(folder: Path, model: Any, tokenizer: Tokenizer) -> None:
    torch.save(rwkv_layout.from_rwkv7(model), folder / RWKV_WEIGHTS)
    if tokenizer.vocabulary.is_text:
        (folder / TOKENIZER_FILE).write_bytes(tokenizer.definition.encode())
    if tokenizer.chat_template:
        (folder / CHAT_TEMPLATE).write_bytes(tokenizer.chat_template.source.encode())


def _logits_in_rwkv(folder: Path, token_ids: torch.Tensor) -> torch.Tensor:
    """Run the rwkv package in a subprocess.

    Importing it fixes its model version for the rest of the process, and switches on TF32 and cuDNN's benchmarking
    there. Neither may happen to the caller's process.
    """
    # The subprocess gets our module search path, so that it finds the packages that this process would.
    environment = os.environ | _RWKV_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="raylm-") as scratch:
        logits_file = Path(scratch, "logits.pt")
        arguments = [str(folder / "model"), json.dumps(token_ids[0].tolist()), str(logits_file)]
        # -P leaves the working directory off the path.
        command = [sys.executable, "-P", "-c", _RWKV_SCRIPT, *arguments]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if process.returncode != 0:
            raise RaylmError(
                f"The rwkv package could not run the export (exit status {process.returncode}), "
                f"so nothing was written.\n{process.stderr.strip()}"
            )
        return torch.load(logits_file, weights_only=True)
