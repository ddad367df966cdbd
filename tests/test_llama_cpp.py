"""Exports in llama.cpp. Its programs must be on the PATH; docs/results.md says how to install them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import raylm

pytestmark = pytest.mark.slow

PROMPT = "12 the cat sees a dog. my bird follows that fox. a dog likes the cat."

# The converter knows tokenizers by a hash of their ids, so it must be told that raylm's BPE splits text as GPT-2's.
CONVERT = "import convert_hf_to_gguf as c; c.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2'; c.main()"
LLAMA3 = {"rope_factor": 8, "rope_original_context": 64, "rope_low_freq_factor": 1, "rope_high_freq_factor": 4}


@pytest.mark.parametrize(
    "model",
    [
        {"rope_base": 321},
        {"tied": False, "rope_base": 500, **LLAMA3},
        {"qkv_bias": True},
        {"qk_norm": True, "head_size": 16},
        {"style": "gpt2", "gelu": "tanh", "mlp_width": None},
    ],
    ids=["llama", "llama3", "qwen2", "qwen3", "gpt2"],
)
def test_an_export_gives_the_same_logits_in_llama_cpp(workshop, model):
    converter = shutil.which("convert_hf_to_gguf.py")
    if not converter or not shutil.which("llama-logits"):
        pytest.skip("needs llama.cpp's convert_hf_to_gguf.py and llama-logits on the PATH")
    pytest.importorskip("gguf")
    pytest.importorskip("sentencepiece")

    changes = {f"model.{key}": value for key, value in model.items()}
    run = workshop.train(changes=changes | {"data.tokenizer": "bpe", "data.seq_len": 64, "optim.lr": 0.03})
    raylm.export(run, "out")
    arguments = [Path("out").absolute(), "--outtype", "f32", "--outfile", Path("model.gguf").absolute()]
    subprocess.run([sys.executable, "-B", "-c", CONVERT, *arguments], cwd=Path(converter).parent, check=True)
    subprocess.run(["llama-logits", "-m", "model.gguf", PROMPT], check=True)

    # llama.cpp keeps keys and values in float16, and reads GELU from a table in float16.
    theirs = np.fromfile("data/llamacpp-model.bin", np.float32)
    np.testing.assert_allclose(theirs, raylm.load(run).logits(PROMPT)[-1], rtol=0, atol=5e-3)
