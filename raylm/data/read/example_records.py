"""Turning the fields of a record into an example: a prompt with its response, or a chat."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from raylm.data.examples import Content, Example, Part
from raylm.data.messages import SYSTEM_ROLES, ChatError, Message, has_unread_keys, looks_like_chat, parse_messages
from raylm.data.read.inputs import Reading
from raylm.data.read.records import BadRecord, Fields

BETWEEN_PROMPT_FIELDS = "\n"

Check = Callable[[Any], Content | BadRecord]  # It takes one field's value as text or as token ids.


def as_example(fields: Fields, reading: Reading, check: Check, counts: Counter[str]) -> Example | BadRecord | None:
    """The record's example. One with an empty response is counted, and gives None."""
    try:
        if reading.chat and (not reading.prompt_fields or looks_like_chat(fields.value)):
            return _chat(_messages_of(fields, counts), reading, counts)
        parts = _parts_of(fields, reading, check)
        if isinstance(parts, BadRecord):
            return parts
        *prompt, response = parts
        if not len(response.content):
            counts["examples dropped because their response is empty"] += 1
            return None
        if reading.chat:
            return _chat(_as_messages(prompt, response), reading, counts)
        return Example(tuple(parts), question=tuple(part.content for part in prompt))
    except ChatError as error:
        return BadRecord("not a valid chat", str(error), list(fields))


def _parts_of(fields: Fields, reading: Reading, check: Check) -> list[Part] | BadRecord:
    """The fields of the prompt that are not empty, and then the response."""
    parts: list[Part] = []
    names = [*reading.prompt_fields, reading.field]
    for number, (name, value) in enumerate(zip(names, [*fields.prompts, fields.value], strict=True), start=1):
        content = check(value)
        if isinstance(content, BadRecord):
            return BadRecord(content.kind, f"in the field {name!r}, {content.detail}", list(fields))

        if number == len(names):
            parts.append(Part(_without_end_id(content, reading), is_scored=True))
        elif len(content):
            if parts and isinstance(parts[-1].content, str) and isinstance(content, str):
                parts.append(Part(BETWEEN_PROMPT_FIELDS))
            parts.append(Part(content))
    return parts


def _without_end_id(response: Content, reading: Reading) -> Content:
    """A response of token ids may end in the end id already. Encoding gives it exactly one."""
    if isinstance(response, str) or reading.token_ids is None:
        return response
    return response[:-1] if response[-1:].tolist() == [reading.token_ids.end_id] else response


def _as_messages(prompt: list[Part], response: Part) -> list[Message]:
    if not all(isinstance(part.content, str) for part in [*prompt, response]):
        raise ChatError("it holds token ids, and data.chat_template lays out only text")
    question = "".join(str(part.content) for part in prompt)
    return parse_messages([{"role": "user", "content": question}, {"role": "assistant", "content": response.content}])


def _messages_of(fields: Fields, counts: Counter[str]) -> list[Message]:
    """The messages of all fields. Those of a prompt field are only read, whoever wrote them."""
    messages = []
    for prompt in fields.prompts:
        if isinstance(prompt, str):
            raise ChatError("its response is a list of messages, and its prompt is not. Leave data.prompt_field out")
        messages += [message._replace(is_scored=False) for message in parse_messages(prompt)]
    messages += parse_messages(fields.value)
    items = [item for value in (*fields.prompts, fields.value) for item in value]
    counts["messages with further keys, which are not read"] += sum(map(has_unread_keys, items))
    return messages


def _chat(messages: list[Message], reading: Reading, counts: Counter[str]) -> Example:
    assert reading.chat is not None
    opens_with_assistant = messages[0].is_scored
    messages[0] = messages[0]._replace(is_scored=False)  # A template cannot ask for a turn that nothing comes before.
    scored = [index for index, message in enumerate(messages) if message.is_scored]
    if not scored:
        raise ChatError("the chat has no answer of the assistant, so nothing in it would be scored")

    parts = reading.chat.example_parts(messages[: scored[-1] + 1])
    counts["opening messages of the assistant, which are only read"] += opens_with_assistant
    counts["messages dropped after a chat's last answer"] += len(messages) - 1 - scored[-1]
    question = tuple(message.content for message in messages[: scored[0]] if message.role not in SYSTEM_ROLES)
    return Example(tuple(parts), question, is_chat=True)
