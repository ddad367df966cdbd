"""What `raylm generate` does with a model of speech."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from raylm.errors import UserError
from raylm.storage import Place

if TYPE_CHECKING:
    from raylm.results.model import Model


def parse_fields(words: list[str]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals and value.strip()):
            raise UserError(f"--field {word} is not a name with a value. Write it as in --field speaker=jackson.")
        if name in fields:
            raise UserError(f"--field gives {name} twice. Give it once.")
        fields[name] = value
    return fields


def speak(
    model: Model, prompts: list[str], out: str | None, fields: dict[str, str], recording: str | None, **options: Any
) -> list[dict[str, Any]]:
    """Return a row for each prompt. It has the file that was written, if `out` is given."""
    from raylm.codecs.audio import ENDINGS
    from raylm.results.speech import check_is_free

    if recording is None and len(prompts) == 1 and prompts[0].lower().endswith(ENDINGS):
        recording = prompts[0]  # Nobody wants a file's name spoken.
        prompts = [""]
    if out is None:
        utterances = model.voice.utterances(prompts, fields, recording, options)
        return [
            {"prompt": prompt, "generated": model.decode(utterance.ids), "has_ended": utterance.has_ended}
            for prompt, utterance in zip(prompts, utterances, strict=True)
        ]

    files = _numbered(Place.of(out), len(prompts))
    for file in files:
        check_is_free(file)
        if recording is not None and str(file) == str(Place.of(recording)):
            raise UserError(f"{file} is the recording of the prompt. Choose another file for --out.")
    spoken = model.speak(prompts, fields=fields, recording=recording, **options)
    return [
        {
            "prompt": prompt,
            "generated": model.decode(speech.ids),
            "has_ended": speech.has_ended,
            "seconds": speech.seconds,
            "file": speech.save(str(file)),
        }
        for prompt, speech, file in zip(prompts, spoken, files, strict=True)
    ]


def _numbered(out: Place, count: int) -> list[Place]:
    """Several prompts give out-1.wav, out-2.wav and so on, with zeros in front so that they sort in order."""
    if count == 1:
        return [out]
    name = Path(out.name)
    return [out.parent / f"{name.stem}-{number:0{len(str(count))}}{name.suffix}" for number in range(1, count + 1)]
