"""Writes the files of a comparison into its folder."""

import json

import pandas as pd

from raylm.artifacts.spreadsheet import to_csv
from raylm.artifacts.user_files import rewrite
from raylm.results.comparison import figure, latex, report
from raylm.results.comparison.result import Comparison
from raylm.storage import Place
from raylm.storage.place import to_json

HASHES_FILE = ".written.json"  # The hash of each file as it was written, which shows whether the user has edited it.


def write_files(comparison: Comparison, folder: Place) -> None:
    """Write or renew the tables, the report and the figure. A file that the user has edited is first copied aside."""
    folder.make_folder()
    hashes = _read_hashes(folder)

    def write(name: str, content: bytes) -> None:
        hashes[name] = rewrite(folder / name, content, hashes.get(name))

    try:
        # The numbers come first, so that they are there even if drawing is interrupted.
        write("results.csv", _csv(comparison.table))
        write("runs.csv", _csv(comparison.runs))
        if comparison.scaling or "ladder.csv" in hashes:
            write("ladder.csv", _csv(comparison.ladder))
        write("results.json", to_json(comparison.to_dict()))
        write("table.tex", latex.render(comparison).encode())
        write("figure.pdf", figure.render(comparison, "pdf"))
        write("figure.png", figure.render(comparison, "png"))
        write("report.html", report.render(comparison).encode())
    finally:
        (folder / HASHES_FILE).write_json(hashes)


def _csv(frame: pd.DataFrame) -> bytes:
    return to_csv(frame).encode()


def _read_hashes(folder: Place) -> dict[str, str]:
    try:
        hashes = json.loads((folder / HASHES_FILE).read())
    except (FileNotFoundError, ValueError):
        return {}
    return hashes if isinstance(hashes, dict) else {}
