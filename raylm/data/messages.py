"""The messages of a chat, from the forms in which data sets and users give them."""

import reprlib
from typing import Any, NamedTuple

MESSAGES_FIELD = "messages"
ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")

# OpenAI's form, which most data sets have, names the first of each pair of keys, and ShareGPT's the second.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TOOL_CALL_KEYS = ("tool_calls", "function_call")
_KNOWN_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_TOOL_CALL_KEYS, "weight"}

# Unicode reserves this noncharacter for a program's own use. Here it tells a template's markers from a message's text.
RESERVED = "\ufdd0"


class ChatError(Exception):
    """A chat is malformed, or its template refuses it. The text is a clause, to follow the name of the place."""


class Message(NamedTuple):
    role: str
    content: str
    is_scored: bool = False


def looks_like_chat(value: Any) -> bool:
    """Whether a value is meant as a list of messages, even if some of them are malformed."""
    if not isinstance(value, list | tuple):
        return False
    return any(isinstance(item, dict) and not item.keys().isdisjoint(_ROLE_KEYS) for item in value)


def parse_messages(value: Any) -> list[Message]:
    """Check a list of messages. The assistant's are scored, unless their "weight" is 0."""
    if not isinstance(value, list | tuple) or not value:
        raise ChatError(f'a chat is a list of messages, each with a "role" and a "content", not {reprlib.repr(value)}')
    return [_parse_message(item, f"message {number}") for number, item in enumerate(value, start=1)]


def has_unread_keys(item: dict[str, Any]) -> bool:
    return any(key not in _KNOWN_KEYS and value for key, value in item.items())


def _parse_message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise ChatError(f'{name} is {reprlib.repr(item)}, and not a record with a "role" and a "content"')
    if any(item.get(key) for key in _TOOL_CALL_KEYS):
        raise ChatError(f'{name} calls a tool, and raylm reads only text. Write the call into its "content"')

    given_role = _first_value(item, _ROLE_KEYS)
    role = str(given_role).lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in ROLES:
        problem = 'has no "role"' if given_role is None else f"has the role {reprlib.repr(given_role)}"
        raise ChatError(f"{name} {problem}; the roles are {', '.join(ROLES)}")

    weight = item.get("weight")
    if weight not in (None, 0, 1):
        raise ChatError(f'the "weight" of {name} is {reprlib.repr(weight)}, and it can only be 0 or 1')
    content = _text_of(_first_value(item, _CONTENT_KEYS), name)
    return Message(role, content, is_scored=role == "assistant" and weight != 0)


def _first_value(item: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _text_of(content: Any, name: str) -> str:
    """A message's content is a text, or a list of parts such as {"type": "text", "text": "Hello"}."""
    if content is None:
        raise ChatError(f'{name} has no "content"')
    if isinstance(content, list) and content and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ChatError(f'the "content" of {name} is {reprlib.repr(content)}, which is not text')
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ChatError(f"{name} holds broken bytes or half of a surrogate pair") from None
    if RESERVED in content:
        raise ChatError(f"{name} holds U+{ord(RESERVED):X}, which is not a character")
    return content


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
