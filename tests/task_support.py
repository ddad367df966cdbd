"""Small task files about the sentences of `support.sentences`."""

import json
import random
from pathlib import Path

WHO = ["the cat", "a dog", "my bird", "that fox"]
DOES = ["sees", "chases", "likes", "follows"]


def write_items(path, items):
    Path(path).write_text("".join(json.dumps(item) + "\n" for item in items))
    return str(Path(path).absolute())


def choice_items(count=12):
    """Each has a verb among two or three words that are spelled backwards."""
    draw = random.Random(0)
    items = []
    for number in range(count):
        choices = [word[::-1] for word in draw.sample(DOES, draw.choice([2, 3]))]
        answer = draw.randrange(len(choices) + 1)
        choices.insert(answer, draw.choice(DOES))
        items.append({"context": f"{number} {draw.choice(WHO)}", "choices": choices, "answer": answer})
    return items


def pair_items():
    return [{"good": f"{who} {does}", "bad": f"{does[::-1]} {who}"} for who, does in zip(WHO, DOES, strict=True)]


def word_items():
    return [{"text": f"{who} {does} {other}"} for who, does, other in zip(WHO[::-1], DOES, WHO, strict=True)]


def write_tasks(folder="."):
    """Write one file of each kind, and return their paths."""
    kinds = {"verbs": choice_items(), "pairs": pair_items(), "words": word_items()}
    return [write_items(Path(folder, f"{name}.jsonl"), items) for name, items in kinds.items()]
