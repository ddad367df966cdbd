"""Synthetic recordings, and corpora of them."""

import io
from pathlib import Path

import numpy as np
import soundfile

WORDS = ["zero", "one", "two", "three"]


def voice(number, rate=8000, seconds=0.2):
    """A buzz whose pitch and loudness depend on the number. It is the same sound at every rate."""
    time = np.arange(round(rate * seconds)) / rate
    pitch = 100 + 7 * number
    harmonics = sum(np.sin(2 * np.pi * pitch * order * time) / order for order in range(1, 6))
    return ((0.1 + 0.03 * (number % 7)) * harmonics * np.sin(np.pi * time / seconds)).astype(np.float32)


def audio_file(samples, rate=8000, format="WAV", subtype="PCM_16"):
    content = io.BytesIO()
    soundfile.write(content, samples, rate, subtype, format=format)
    return content.getvalue()


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_clips(folder, numbers=range(4), name="{}.wav"):
    for number in numbers:
        write(Path(folder, name.format(number)), audio_file(voice(number)))


def write_audio_folder(folder, numbers=range(4)):
    write_clips(folder, numbers)
    rows = [f"{number}.wav,{WORDS[number % 4]},{'Ann' if number % 2 else 'Bo'}\n" for number in numbers]
    write(Path(folder, "metadata.csv"), "file_name,text,speaker\n" + "".join(rows))
    return str(folder)
