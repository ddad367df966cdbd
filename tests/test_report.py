"""`raylm report`."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import raylm
from raylm.results.charts import thin
from tests.support import FAMILIES, ROOT, sentences, write_jsonl


class Page(HTMLParser):
    """The tags, the text, the tables' rows and the charts of an HTML file, and its links to anything outside it."""

    def __init__(self, file):
        super().__init__()
        self.source = Path(file).read_text(encoding="utf-8")
        self.tags = set()
        self.external_links = []
        self.text = ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, value in attributes:
            if name.endswith(("src", "href")) and not value.startswith("#"):
                self.external_links.append(value)

    def handle_data(self, data):
        self.text += data

    def figures(self):
        """The table of runs, as a dict for each run's name."""
        table = re.search(r'<table class="figures">.*?</table>', self.source, re.DOTALL)[0]
        rows = [re.findall(r"<t[hd]>(?:<i.*?</i>)?(.*?)</t[hd]>", row) for row in re.findall("<tr>.*</tr>", table)]
        header, *rows = filter(None, rows)
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    def charts(self, title):
        """The SVG of each chart whose title starts so."""
        return re.findall(rf"<figcaption>{title}.*?</svg>", self.source, re.DOTALL)

    def runs_in_charts(self, title):
        return [set(re.findall("<title>(.*?)</title>", chart)) for chart in self.charts(title)]


def copy(run, name):
    return Path(shutil.copytree(run.path, name, ignore=shutil.ignore_patterns("checkpoints", "best", "final")))


def change_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def write_log(folder, records):
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def unfinished_run(workshop):
    return workshop.train(stop_at=5)


def test_a_report_of_several_runs(workshop, cli, unfinished_run):
    runs = [workshop.trained(family).path for family in FAMILIES]
    page = Page(cli("report", *runs, unfinished_run.path).out.strip())

    titles = [
        "Loss against steps",
        "Loss against tokens",
        "Loss against training seconds",
        "Learning rate",
        "Gradient norm",
        "Tokens per second",
        "MFU",
        "Expert loads",
        "Spike rate",
        "Accuracy by mask rate",
        "Settings that differ",
    ]
    assert [title for title in titles if title not in page.text] == []
    assert f"{workshop.trained().report['val']['loss']:.5g}" in page.text
    assert re.search("differ in their validation rows.*model.family: .*denoiser", page.text)
    assert "differ in tokenizer" not in page.text
    assert {workshop.trained("denoiser").place.name} in page.runs_in_charts("Loss against steps")
    assert page.external_links == []


def test_a_partial_loss_is_marked_and_ranks_last(workshop, unfinished_run):
    copy(workshop.trained(), "runs/whole")
    write_log(copy(unfinished_run, "runs/partial"), [{"step": 4, "val/loss": 0.5, "val/bits_per_byte": 0.25}])

    page = Page(raylm.report("runs"))

    figures = page.figures()
    assert list(figures) == ["whole", "partial"]
    assert (figures["partial"]["validation loss"], figures["partial"]["bits per byte"]) == ("0.5*", "0.25*")
    assert figures["whole"]["validation loss"] == f"{workshop.trained().report['val']['loss']:.5g}"
    assert "* A partial figure: the last evaluation during training" in page.text
    assert "differ in" not in page.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "warning", "share_bits_per_byte"),
    [
        ({"data.tokenizer": "byte"}, "differ in tokenizer (data.tokenizer: char or byte)", True),
        ({"data.seq_len": 16}, "The cause is data.seq_len: 24 or 16.", True),
        ({"train.eval_rows": 3}, "The cause is train.eval_rows: 512 or 3.", True),
        ({"data.validation_fraction": 0.3}, "The cause is data.validation_fraction: 0.1 or 0.3.", False),
    ],
)
def test_losses_that_do_not_compare_get_their_own_charts_and_a_cause(workshop, changes, warning, share_bits_per_byte):
    copy(workshop.trained(), "runs/a")
    copy(workshop.train(changes=changes | {"train.steps": 1}), "runs/b")

    page = Page(raylm.report("runs"))

    assert warning in page.text
    assert page.text.count("These runs differ") == 1
    assert page.runs_in_charts("Loss against steps") == [{"a"}, {"b"}]
    assert page.runs_in_charts("Learning rate") == [{"a", "b"}]
    assert page.runs_in_charts("Validation bits per byte") == ([{"a", "b"}] if share_bits_per_byte else [{"a"}, {"b"}])


def test_a_corpus_that_changed_between_runs_is_named_as_the_cause(workshop):
    for name, count in (("a", 100), ("b", 150)):
        corpus = write_jsonl("corpus.jsonl", sentences(count))
        changes = {"data.path": corpus, "data.tokenizer": "byte", "train.steps": 1, "run.dir": f"runs/{name}"}
        workshop.train(changes=changes)

    page = Page(raylm.report("runs"))

    assert "The cause is data's hash" in page.text
    assert page.runs_in_charts("Validation bits per byte") == [{"a"}, {"b"}]


def test_fifty_runs_stay_apart(workshop):
    names = [f"a-long-name-for-run-{number}" for number in range(50)]
    for number, name in enumerate(names):
        folder = copy(workshop.trained(), f"study/{name}")
        change_json(folder / "report.json", lambda report, number=number: report["val"].update(loss=100 - number))
    write_log(folder, [{"step": 4, "val/loss": 418_751.0}])

    page = Page(raylm.report(*(f"study/{name}" for name in names)))

    assert "<h1>50 runs in study</h1>" in page.source
    assert list(page.figures()) == names[::-1]
    assert len(set(re.findall('<i style="background: (.*?)">', page.source))) == 50
    assert page.runs_in_charts("Loss against steps") == [set(names)]
    assert "off the chart, up to 419k" in page.charts("Loss against steps")[0]


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=200), st.integers(2, 50))
def test_a_thinned_line_keeps_its_ends_and_its_extremes(values, count):
    points = list(enumerate(values))
    kept = thin(points, count)
    assert kept == sorted(set(kept) & set(points))
    assert len(kept) <= count + 3
    assert (kept[0], kept[-1]) == (points[0], points[-1])
    assert {min(values), max(values)} <= {value for _, value in kept}


@pytest.mark.parametrize(
    ("spike", "step"),
    [({"train/loss": 2000.0}, "12,370"), ({"train/loss_max": 2000.0, "train/loss_max_step": 12_363}, "12,363")],
)
def test_a_spike_in_a_long_log_is_drawn_and_named(workshop, spike, step):
    records = [{"step": 10 * number, "train/loss": 3.0} for number in range(1, 5000)]
    records[1236] |= spike
    write_log(copy(workshop.trained(), "run"), records)

    page = Page(raylm.report("run"))

    assert page.figures()["run"]["largest spike"] == f"2k at step {step}"
    (chart,) = page.charts("Training loss")
    line = re.search(r'<title>run</title>\s*<path d="(.*?)"', chart, re.DOTALL)[1]
    heights = re.findall(r"[ML] \S+ (\S+)", line)
    assert len(set(heights)) == 2
    assert len(heights) < 1000


def test_warnings_lost_text_and_layer_norms_are_shown(workshop):
    folder = copy(workshop.trained(), "run")
    change_json(folder / "report.json", lambda report: report.update(warnings=["It is <worse> than unigram."]))
    change_json(folder / "report.json", lambda report: report["val"].update(bits_per_byte=0.68, lost_fraction=0.9))
    write_log(folder, [{"step": 1, "val/bits_per_byte": 0.7, "layers/blocks.0/grad_norm": 1.0}])

    page = Page(raylm.report("run"))

    assert "run: It is <worse> than unigram." in page.text
    assert page.figures()["run"]["bits per byte"] == "0.68†"
    assert "† The tokenizer lost up to 90% of the text" in page.text
    assert "stroke-dasharray" in page.charts("Validation bits per byte")[0]
    assert page.runs_in_charts("Gradient norm by layer") == [{"blocks.0"}]


def test_a_folder_with_a_sweep_and_a_damaged_run(workshop, cli):
    shutil.copytree(ROOT / "tests/stored/v1/sweep", "runs/sweep")
    change_json(Path("runs/sweep/sweep.json"), lambda sweep: sweep["trials"][0].update(status="stopped", score=2.5))
    copy(workshop.trained(), "runs/good")
    (copy(workshop.trained(), "runs/bad") / "config.yaml").write_text("a: [")

    result = cli("report", "runs", "runs/good")

    page = Page(result.out.strip())
    assert set(page.figures()) == {"good", "sweep/trial-000"}
    assert "<td>2.5*</td>" in page.source
    assert "runs/bad: Left out." in page.text
    assert "leaves out" in result.err


def test_a_report_refuses_another_file_and_a_missing_run(workshop, cli):
    Path("mine.html").write_text("mine")
    assert cli("report", workshop.trained().path, "-o", "mine.html").status == 2
    assert Path("mine.html").read_text() == "mine"
    assert cli("report", "nowhere").status == 2
    assert "There is no run or sweep" in cli("report", ".").err


def test_users_text_stays_text_in_reports_and_on_the_terminal(workshop, capsys):
    # It holds HTML, matplotlib's mathematics, rich's markup and a terminal's escape sequence.
    markup = "<script>alert(1)<img src=x> $^$ [bold] \x1b[2J"
    source_name = "<b>$^$"
    changes = {
        "data.path": None,
        "data.mixture": {source_name: {"path": workshop.corpus}},
        "data.tokenizer": "byte",
        "run.dir": markup,
        "train.steps": 1,
        "train.sample_every": 1,
        "train.sample_prompt": markup,
    }
    run = raylm.pretrain(workshop.config(changes=changes))
    escaped = markup.replace("\x1b", "\\x1b")

    printed = "".join(capsys.readouterr())
    assert escaped in printed
    assert "\x1b" not in printed

    page = Page(raylm.report(run))
    assert page.tags.isdisjoint({"script", "img", "b"})
    assert page.text.count(escaped) >= 4
    assert source_name in page.text
