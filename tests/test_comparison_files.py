"""The files that a comparison writes, and how its result is shown. Names stay text in all of them."""

import html
import json
import shutil
import subprocess

import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

from raylm.results.comparison import figure, fonts, latex, report
from raylm.results.comparison.analysis import analyse
from raylm.results.comparison.files import write_files
from raylm.results.comparison.records import Evidence, Failure, Search
from raylm.storage import Place
from tests.comparisons import LAWS, SIZES, evidence_of, ladder_evidence, scored_runs

LATIN_NAMES = ["_a$x^{2$&%#~\\b", "=1+1", '<b>"[red]"</b>', "[*]--ğ|`"]
NAMES = [*LATIN_NAMES, "模型 Модель"]
TASKS = {"<i>task": {"acc": 0.6, "acc_norm": None, "stderr": float("nan"), "chance": 0.5, "bits_per_byte": 1.5}}


def compared(names, budgets=(1e12, 4e12)):
    """The first candidate is the best, the second is a bound, and the third has its rate at an edge."""
    run_lists = []
    searches = []
    for rank, name in enumerate(names):
        for budget in budgets:
            scores = [2 + rank / 2 + seed * (rank + 1) / 1000 for seed in range(3)]
            run_lists.append(scored_runs(name, scores, budget=budget, is_bound=rank == 1, tasks=TASKS))
            trials = {0.003: 2.2, 0.01: 2.1, 0.03: None}
            searches.append(Search(candidate=name, budget=budget, scores=trials, lr=0.01, is_at_edge=rank == 2))
    failures = [Failure(candidate="leaky", kind="refused", reason="It sees <u>later\ntokens.")]
    texts = {"name": "<s>study", "data": "<s>corpus", "levelled": {"data.seq_len": "<s>64"}}
    return analyse(evidence_of(*run_lists, candidates=[*names, "leaky"], searches=searches, failures=failures, **texts))


@pytest.fixture(scope="module")
def comparison():
    return compared(NAMES)


@pytest.fixture(scope="module")
def folder(comparison, tmp_path_factory):
    path = tmp_path_factory.mktemp("comparison")
    write_files(comparison, Place.of(path))
    return path


@pytest.fixture
def drawn(monkeypatch):
    """The figures that get saved."""
    figures = []
    save = Figure.savefig

    def save_and_remember(self, *arguments, **options):
        figures.append(self)
        save(self, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", save_and_remember)
    return figures


def test_results_csv_has_the_promised_columns_and_no_formula(comparison, folder):
    table = pd.read_csv(folder / "results.csv")
    promised = "candidate flops parameters tokens lr seeds bits_per_byte ci_low ci_high is_bound"
    assert list(table.columns[:10]) == promised.split()
    assert table.candidate.tolist() == [name.replace("=", "'=") for name in NAMES] * 2
    assert table.bits_per_byte.tolist() == pytest.approx([2 + rank / 2 + (rank + 1) / 1000 for rank in range(5)] * 2)
    assert table.is_bound.tolist() == [False, True, False, False, False] * 2
    assert table["tasks.<i>task.acc"].tolist() == pytest.approx([0.6] * 10)
    assert comparison.table.candidate.tolist() == NAMES * 2
    assert len(pd.read_csv(folder / "runs.csv")) == 30


def test_the_json_is_strict_and_complete(comparison, folder):
    stored = json.loads((folder / "results.json").read_text("utf-8"), parse_constant=pytest.fail)
    assert stored == comparison.to_dict()
    assert len(stored["verdicts"]) == 20
    assert stored["searches"][0]["trials"][-1] == {"lr": 0.03, "bits_per_byte": None}
    assert stored["failures"][0]["kind"] == "refused"


def test_the_report_and_the_notebook_show_names_as_text(comparison, folder):
    page = (folder / "report.html").read_text("utf-8")
    for markup in (page, comparison._repr_html_()):
        assert not any(tag in markup for tag in ("<b>", "<u>", "<s>", "<i>task"))
        assert all(text in html.unescape(markup) for text in [*NAMES, "≤ 2.502", "was refused"])
    expected = [*map(str, comparison.verdicts), "0.03: no score", "<s>corpus", "<s>64", "Limits"]
    assert all(text in html.unescape(page) for text in expected)


def test_the_terminal_shows_the_best_candidates_verdicts(comparison, capsys):
    comparison.show()
    for text in (capsys.readouterr().out, repr(comparison)):
        assert all(name in text for name in NAMES)
        assert text.count("At 1e12 FLOPs") == 4 and "all 20 pairs" in text


def test_the_figure_has_each_name_and_each_interval(comparison, folder, drawn):
    pdf = (folder / "figure.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")

    with matplotlib.rc_context({"text.usetex": True}):
        assert figure.render(comparison, "pdf") == pdf
    labels = [text.get_text() for text in drawn[0].legends[0].get_texts()]
    assert labels[:4] == [NAMES[0], f"{NAMES[1]} (≤ bound)", *NAMES[2:4]]
    for name, bars in zip(NAMES, drawn[0].axes[0].containers, strict=True):
        ends = [y for segment in bars.lines[2][0].get_segments() for _, y in segment]
        rows = comparison.table[comparison.table.candidate == name]
        assert ends == pytest.approx(rows[["ci_low", "ci_high"]].to_numpy().ravel())


def test_one_budget_is_drawn_as_a_ranking_even_with_one_seed(drawn):
    figure.render(analyse(evidence_of(scored_runs("_b", [3.0]), scored_runs("$a^{", [2.0, 2.1]))), "pdf")
    assert [label.get_text() for label in drawn[0].axes[0].get_yticklabels()] == ["$a^{", "_b"]


def test_a_letter_that_no_font_has_is_spelled_out():
    name = "Мğ\U0010fffd"
    assert fonts.lettering_for([name], is_for_browser=False).spell(name) == "Мğ\\U0010fffd"


def test_the_table_escapes_names_and_marks_what_needs_care(folder):
    table = (folder / "table.tex").read_text("utf-8")
    assert r"\_a\$x\textasciicircum{}\{2\$\&\%\#\textasciitilde{}\textbackslash{}b &" in table
    assert "模型 Модель &" in table and "XeLaTeX" in table
    assert r"$\leq 2.502$ & $\pm\,0.005$" in table and r"0.01$^\dagger$" in table
    assert r"\mathbf" not in table  # Nothing beats a bound.
    assert all(line.startswith("%") for line in table.partition("\\end{table}\n")[2].splitlines())
    assert r"\mathbf{2.001}" in latex.render(
        analyse(evidence_of(scored_runs("a", [2, 2.001, 2.002]), scored_runs("b", [3, 3.002, 3.001])))
    )


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_table_compiles(tmp_path):
    (tmp_path / "table.tex").write_text(latex.render(compared(LATIN_NAMES)), "utf-8")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    printed = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert all(text in printed for text in ("=1+1", '<b>"[red]"</b>', "[*]--", "&%#"))


def test_a_ladder_adds_its_laws_to_the_report(drawn):
    evidence = ladder_evidence({"early": LAWS["early"]}, seeds=2)
    comparison = analyse(evidence_of(evidence.runs))
    page = report.render(comparison)
    assert comparison.scaling.fits["early"].law.interval_text("alpha") in page
    assert "fitted without it" in page and "best parameters" in page
    by_size = drawn[0].axes[1]
    assert [list(bars.lines[0].get_xdata()) for bars in by_size.containers] == [list(SIZES)] * 3


def test_an_edited_file_is_kept_when_the_files_are_renewed(tmp_path):
    write_files(analyse(Evidence(candidates=["a"], runs=[])), Place.of(tmp_path))
    assert pd.read_csv(tmp_path / "results.csv").empty
    (tmp_path / "table.tex").write_text("my caption")

    name = "caf\udce9\r\x1b[31m"  # From a file name that is not UTF-8.
    renewed = analyse(evidence_of(scored_runs(name, [2.0, 2.1], size=name, trunk=name, tasks={name: {"acc": 1.0}})))
    write_files(renewed, Place.of(tmp_path))
    assert [copy.read_text() for copy in tmp_path.glob("*.edited-*")] == ["my caption"]
    assert pd.read_csv(tmp_path / "ladder.csv").candidate.tolist() == [r"caf\udce9\r\x1b[31m"]
    assert repr(renewed).replace("\n", "").isprintable()
