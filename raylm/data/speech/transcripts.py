"""The vocabulary of a model of speech, and the ids of the text that it is to speak.

    | the codec's ids | the end id | 128 ids for text |

The codec's ids come first and unchanged, so a model that was trained on those alone keeps their meaning. The ids for
text are the table of AGENDD/TTS-RWKV, with one of its spare ids as a mark between the fields of a prompt.
"""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from raylm.data.special_tokens import END
from raylm.data.tokenizer import UNKNOWN, Tokenizer
from raylm.vocabulary import CodecInfo, Vocabulary

TEXT_IDS = 128
BEGIN_TEXT = "<|begin text|>"
END_TEXT = "<|end text|>"
BETWEEN_FIELDS = "\n"
SYMBOLS = (
    *string.ascii_lowercase,
    *string.digits,
    UNKNOWN,
    BEGIN_TEXT,
    END_TEXT,
    *" .,!?'\"-",
    *"”â)]“è£;à$[’üê:(é&",
    BETWEEN_FIELDS,
)
_INDEX = {symbol: index for index, symbol in enumerate(SYMBOLS)}


def vocabulary_for(codec: CodecInfo) -> Vocabulary:
    first_text_id = codec.size + 1
    return Vocabulary(
        size=first_text_id + TEXT_IDS,
        end_id=codec.size,
        is_text=False,
        unknown_id=first_text_id + _INDEX[UNKNOWN],
        prompt_only=TEXT_IDS,
        codec=codec,
    )


def tokenizer_for(codec: CodecInfo) -> Tokenizer:
    """It spells the codec's ids as numbers, as the stand-in for token ids does. Text goes through `prompt_ids`."""
    text_symbols = [symbol if len(symbol) > 1 else f"<{symbol}>" for symbol in SYMBOLS]
    spare_symbols = [f"<|spare {index}|>" for index in range(len(SYMBOLS), TEXT_IDS)]
    symbols = [*map(str, range(codec.size)), END, *text_symbols, *spare_symbols]
    vocab = {symbol: token_id for token_id, symbol in enumerate(symbols)}
    backend = tokenizers.Tokenizer(models.WordLevel(vocab, unk_token=UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer(Tokenizer.adapt(backend, END).definition, vocabulary_for(codec))


def prompt_ids(fields: str | Sequence[str], vocabulary: Vocabulary) -> list[int]:
    """The ids after which speech follows. In a single text, a line end divides fields such as speaker and words."""
    if isinstance(fields, str):
        fields = fields.split(BETWEEN_FIELDS)
    text = BETWEEN_FIELDS.join(filter(None, map(_normalized, fields)))
    symbols = [BEGIN_TEXT, *text, END_TEXT]
    return [vocabulary.scored_size + _INDEX.get(symbol, _INDEX[UNKNOWN]) for symbol in symbols]


def prompt_text(ids: Sequence[int] | np.ndarray, vocabulary: Vocabulary) -> str:
    """The text among these ids, in lower case. A character that the table lacks comes back as U+FFFD."""
    indices = [token_id - vocabulary.scored_size for token_id in map(int, ids)]
    symbols = [SYMBOLS[index] for index in indices if 0 <= index < len(SYMBOLS)]
    return "".join(symbol for symbol in symbols if symbol not in (BEGIN_TEXT, END_TEXT)).replace(UNKNOWN, "\ufffd")


def unknown_characters(text: str) -> list[str]:
    """The characters of this text that the table lacks, each once."""
    return [character for character in dict.fromkeys(_normalized(text)) if character not in _INDEX]


def _normalized(text: str) -> str:
    """Lower case, with each accent joined to its letter, and one space between words."""
    return " ".join(unicodedata.normalize("NFC", text).lower().split())
