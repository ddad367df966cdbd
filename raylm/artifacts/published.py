"""The files of a published model other than its weights: its config, tokenizer, chat templates, card and licence.

raylm changes a tokenizer so that it adds nothing to a document, and has no use for most of the rest. So a model folder
keeps the original files in `published.json`, through any further training, and an export writes them back.
"""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import tokenizers

from raylm.data.chat_template import ChatTemplate
from raylm.errors import UserError
from raylm.storage import Place

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
CARD = "README.md"
FURTHER_TEMPLATES = "additional_chat_templates"  # A folder with a .jinja file for each named template.

NAMES = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, "added_tokens.json", CHAT_TEMPLATE)
NAMES_FOR_PEOPLE = (CARD, "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md")
_FURTHER_TEMPLATE = re.compile(rf"{FURTHER_TEMPLATES}/[\w. -]+\.jinja")


def is_kept(name: str) -> bool:
    """Whether a file of this name is kept. An export writes no other name, whatever a model folder holds."""
    return name in NAMES or name in NAMES_FOR_PEOPLE or bool(_FURTHER_TEMPLATE.fullmatch(name))


@dataclass(frozen=True)
class Published:
    """Reads those files as transformers does."""

    files: dict[str, str]  # The text of each file, by its name.

    @classmethod
    def read(cls, folder: Place) -> Self:
        further_templates = (folder / FURTHER_TEMPLATES).children() if (folder / FURTHER_TEMPLATES).is_folder() else []
        names = [*NAMES, *NAMES_FOR_PEOPLE, *(f"{FURTHER_TEMPLATES}/{file.name}" for file in further_templates)]
        present = [name for name in names if is_kept(name) and (folder / name).exists()]
        return cls({name: (folder / name).read().decode("utf-8-sig", errors="replace") for name in present})

    def mapping(self, name: str) -> dict[str, Any]:
        """The content of a JSON file, which is empty if the model has no such file."""
        try:
            content = json.loads(self.files.get(name, "{}"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"The model's {name} is not valid JSON ({error}).") from None
        if not isinstance(content, dict):
            raise UserError(f"The model's {name} does not hold keys with values.")
        return content

    @property
    def has_chat_template(self) -> bool:
        return CHAT_TEMPLATE in self.files or bool(self.mapping(TOKENIZER_CONFIG).get("chat_template"))

    @property
    def chat_template(self) -> ChatTemplate | None:
        if not self.has_chat_template:
            return None
        config = self.mapping(SPECIAL_TOKENS) | self.mapping(TOKENIZER_CONFIG)
        return ChatTemplate.of_tokenizer(config, self.files.get(CHAT_TEMPLATE))

    @property
    def stop_ids(self) -> list[int]:
        """The ids at which generation stops. The config counts only if there is no generation config."""
        ids = self.mapping(GENERATION_CONFIG if GENERATION_CONFIG in self.files else CONFIG).get("eos_token_id")
        return [token_id for token_id in (ids if isinstance(ids, list) else [ids]) if isinstance(token_id, int)]

    @property
    def start_id(self) -> int | None:
        """The id that the tokenizer puts before every text. A `bos_token` that it does not add is no start token."""
        processor = json.loads(self._tokenizer.to_str())["post_processor"] or {}
        for step in processor.get("processors", [processor]):
            match step:
                case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": name}}, *_]}:
                    return step["special_tokens"][name]["ids"][0]
                case {"cls": [_, int(token_id)]}:  # RoBERTa's and BERT's kinds.
                    return token_id
        return None

    def encode_prompt(self, text: str) -> list[int]:
        """Encode without a start token. Unlike in a corpus, text that spells a special token becomes that token."""
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.files[TOKENIZER])
        except Exception as error:  # `tokenizers` raises no narrower type.
            raise UserError(f"The model's {TOKENIZER} cannot be read ({error}).") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()

        config = self.mapping(SPECIAL_TOKENS) | self.mapping(TOKENIZER_CONFIG)
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        declared = [token for token in _special_tokens_in(config) if tokenizer.token_to_id(token) is not None]
        tokenizer.add_special_tokens([token for token in declared if token not in added])
        tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
        return tokenizer


def _special_tokens_in(config: dict[str, Any]) -> list[str]:
    """The tokens under keys such as `eos_token` and `additional_special_tokens`."""
    tokens = []
    for key, value in config.items():
        if not key.endswith(("_token", "_special_tokens")):
            continue
        for entry in value if isinstance(value, list) else [value]:
            match entry:
                case str(token) | {"content": str(token)}:
                    tokens.append(token)
    return tokens
