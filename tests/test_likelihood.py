"""Scoring continuations: against one request at a time, against all orders for the denoiser, and from text."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import raylm
from raylm.artifacts.model_text import ModelText
from raylm.data import tokenizer as tokenizers
from raylm.errors import UserError
from raylm.models import batching, likelihood, likelihood_bound
from raylm.models.blueprint import Blueprint
from raylm.models.family import Family
from raylm.models.gpt import GPT
from raylm.models.likelihood import loglikelihood
from raylm.models.likelihood_bound import random_draws
from raylm.models.own import PlainModule
from raylm.settings.families import parse_model_settings
from raylm.vocabulary import Vocabulary
from tests.support import random_model, sentences, write_jsonl

SPEEDRUN = {"style": "modern", "token_shift": True, "bigram_rows": 31, "value_embeddings": True, "dropout": 0}
OWN_SETTINGS = parse_model_settings({"family": "mine.py:Mine"})
VOCABULARY = Vocabulary(50, 49)


class Recurrent(Family):
    """Its cache has the batch as the second dimension."""

    def __init__(self):
        super().__init__(OWN_SETTINGS, VOCABULARY, 24)
        self.embedding = nn.Embedding(50, 16)
        self.gru = nn.GRU(16, 50, num_layers=2, batch_first=True)

    def features(self, ids, cache=None):
        hidden, state = self.gru(self.embedding(ids), cache.layers[0].get("state") if cache else None)
        if cache:
            cache.layers[0]["state"] = state
            cache.length += ids.shape[1]
        return hidden


def seeded(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build().double().eval()


CAUSAL_MODELS = {
    "llama": lambda: random_model("gpt", dtype=torch.float64),
    "gpt2": lambda: random_model("gpt", dtype=torch.float64, style="gpt2", kv_heads=None),
    "speedrun": lambda: random_model("gpt", dtype=torch.float64, **SPEEDRUN),
    "moe": lambda: random_model("moe", dtype=torch.float64),
    "rwkv7": lambda: random_model("rwkv7", dtype=torch.float64),
    "srcn": lambda: random_model("srcn", dtype=torch.float64),
    "masked gpt2": lambda: random_model("gpt", dtype=torch.float64, style="gpt2", kv_heads=None, mask_documents=True),
    "masked speedrun": lambda: random_model("gpt", dtype=torch.float64, mask_documents=True, **SPEEDRUN),
    "masked moe": lambda: random_model("moe", dtype=torch.float64, mask_documents=True),
    "masked rwkv7": lambda: random_model("rwkv7", dtype=torch.float64, mask_documents=True),
    "own cache": lambda: seeded(Recurrent),
    "own module": lambda: seeded(lambda: PlainModule(Recurrent(), OWN_SETTINGS, VOCABULARY, 24)),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def small_passes(monkeypatch):
    monkeypatch.setattr(batching.PassSize, "on", lambda device: batching.PassSize(positions=60, overhead=4))


def questions():
    """Contexts that are empty, short, equally long and too long, each with three choices. Some hold end ids."""
    draw = random.Random(0)

    def ids(length):
        return [min(draw.randrange(58), VOCABULARY.end_id) for _ in range(length)]

    contexts = [ids(length) for length in (0, 1, 2, 9, 9, 9, 13, 30)]
    return [(context, ids(draw.randint(1, 7))) for context in contexts for _ in range(3)]


def score_alone(model, context, continuation):
    ids = [*(context or [model.vocabulary.end_id]), *continuation]
    inputs = ids[:-1][-(model.context or len(ids)) :]
    log_probabilities = model(torch.tensor([inputs]))[0, -len(continuation) :].log_softmax(-1)
    total = sum(float(row[token]) for row, token in zip(log_probabilities, continuation, strict=True))
    return total, log_probabilities.argmax(-1).tolist() == continuation


def assert_same_scores(ours, theirs, tolerance=1e-9):
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=tolerance)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]


def record_passes(model):
    """Return a list that gets the shape of the ids of each pass."""
    shapes = []
    features = model.features
    model.features = lambda ids, cache=None: shapes.append(ids.shape) or features(ids, cache)
    return shapes


@pytest.mark.parametrize("name", CAUSAL_MODELS)
def test_the_fast_path_and_its_twin_give_what_each_request_gives_alone(name, small_passes):
    model = CAUSAL_MODELS[name]()
    requests = questions()
    context, _ = requests[9]
    first = int(model(torch.tensor([context]))[0, -1].argmax())
    second = int(model(torch.tensor([[*context, first]]))[0, -1].argmax())
    requests += [(context, [first, second]), (context, [first, (second + 1) % 50])]

    expected = [score_alone(model, *request) for request in requests]
    assert [is_greedy for _, is_greedy in expected[-2:]] == [True, False]
    assert_same_scores(loglikelihood(model, requests), expected)
    by_twin = sorted(likelihood.score_plain(model, requests, lambda: None))
    assert_same_scores([score for _, score in by_twin], expected)


@pytest.mark.parametrize("name", [name for name in CAUSAL_MODELS if name.startswith("masked")])
def test_with_masked_documents_an_earlier_document_changes_no_score(name, small_passes):
    model = CAUSAL_MODELS[name]()
    earlier, end = [5, 6, 7, 8, 9, 10], [VOCABULARY.end_id]
    choices = [[1, 2], [3], [4, 5, 6]]
    for context, alone in [(earlier + end, []), (earlier + end + [7, 8], [*end, 7, 8])]:
        scores = loglikelihood(model, [(context, choice) for choice in choices])
        assert_same_scores(scores, [score_alone(model, alone, choice) for choice in choices])


def test_a_shared_context_is_read_once_and_logits_are_computed_only_for_targets():
    model = random_model("gpt")
    shapes = record_passes(model)
    logit_rows = []
    logits = model.logits
    model.logits = lambda features: logit_rows.append(len(features)) or logits(features)

    loglikelihood(model, [([question] * 20, [choice, 1, 2]) for question in range(5) for choice in range(4)])
    assert shapes == [(5, 19), (20, 3)]
    assert sum(logit_rows) == 60


@pytest.mark.parametrize("family", ["gpt", "denoiser"])
@pytest.mark.parametrize("count", [0, 12])
def test_a_rank_makes_passes_for_as_long_as_any_other_does(family, count, small_passes):
    model = random_model(family)
    requests = [(context, continuation[:2]) for context, continuation in questions()[:count]]
    expected = loglikelihood(model, requests)
    shapes = record_passes(model)
    calls = []

    def any_rank(is_busy):
        assert len(calls) == len(shapes)
        calls.append(is_busy)
        return is_busy or calls.count(False) <= 3

    assert loglikelihood(model, requests, any_rank) == expected
    assert len(shapes) == calls.count(True) + 3


@pytest.mark.parametrize(("family", "longest"), [("gpt", 24), ("denoiser", 23)])
def test_a_continuation_may_be_empty_or_fill_the_context_but_not_exceed_it(family, longest):
    model = random_model(family)
    empty, full = loglikelihood(model, [([1, 2], []), ([1, 2], [3] * longest)])
    assert empty == (0.0, True) and -math.inf < full[0] < 0
    with pytest.raises(UserError, match=f"has {longest + 1} tokens, and this model can score at most {longest} "):
        loglikelihood(model, [([1], [3] * (longest + 1))])


def test_only_a_family_that_says_so_has_its_cache_copied(small_passes):
    class Forgetful(GPT):
        def features(self, ids, cache=None):
            return super().features(ids)

    model = seeded(lambda: Forgetful(random_model("gpt").settings, VOCABULARY, 24))
    assert_same_scores(loglikelihood(model, questions()), [score_alone(model, *each) for each in questions()])
    model.cache_is_batch_first = True
    with pytest.raises(UserError, match="its cache covers 0 positions"):
        loglikelihood(model, questions())


def test_a_family_that_is_neither_causal_nor_bounded_is_refused():
    model = type("Filler", (Recurrent,), {"is_causal": False})()
    with pytest.raises(UserError, match=r"mine\.py:Mine is not causal"):
        loglikelihood(model, [([1], [2])])


class TestTheDenoisersBound:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        return random_model("denoiser", vocab_size=6, dtype=torch.float64)

    def by_order(self, model, context, continuation):
        """The log-probability of writing the continuation one token at a time, for each of its orders."""
        totals = []
        for order in itertools.permutations(range(len(continuation))):
            row = [model.mask_id] * len(continuation)
            total = 0.0
            for position in order:
                logits = model(torch.tensor([[model.start_id, *context, *row]]))[0, 1 + len(context) + position]
                total += float(logits.log_softmax(-1)[continuation[position]])
                row[position] = continuation[position]
            totals.append(total)
        return np.array(totals)

    @pytest.mark.parametrize("context", [[], [3, 1]])
    def test_it_is_the_mean_over_all_orders_and_below_the_true_likelihood(self, model, context):
        totals = self.by_order(model, context, [0, 4, 4, 2])
        ((bound, _),) = loglikelihood(model, [(context, [0, 4, 4, 2])])
        assert bound == pytest.approx(totals.mean(), abs=1e-9)
        assert bound < math.log(np.exp(totals).mean())

    def test_the_estimate_of_evaluation_has_that_mean(self, model):
        row = np.array([0, 4, 4, 2])
        totals = self.by_order(model, [], row.tolist())
        unigram = torch.zeros(6, dtype=torch.float64)
        estimates = [
            model.evaluation_metrics(model.evaluate([row] * 40, range(first, first + 40), unigram))["loss_bound"]
            for first in range(0, 400, 40)
        ]
        standard_error = np.std(estimates, ddof=1) / math.sqrt(len(estimates))
        assert standard_error < 0.01
        assert np.mean(estimates) == pytest.approx(-totals.mean() / 4, abs=3 * standard_error)

    @pytest.mark.parametrize("draw_count", [1, 3, 8])
    def test_random_draws_weigh_each_mask_as_the_orders_do(self, draw_count):
        generator = np.random.default_rng(0)
        repeats = 6000 // draw_count
        weights = dict.fromkeys(itertools.product([False, True], repeat=3), 0.0)
        for _ in range(repeats):
            for is_masked, weight in random_draws(3, draw_count, generator):
                weights[tuple(is_masked.tolist())] += weight / repeats
        # Of the six orders, two write a given token last, one writes it second to last before another, and two first.
        expected = {0: 0, 1: 2 / 6, 2: 1 / 6, 3: 2 / 6}
        assert weights == pytest.approx({mask: expected[sum(mask)] for mask in weights}, rel=0.1)

    def test_a_long_continuation_gets_a_close_estimate(self, model, monkeypatch):
        requests = [([1, 2], [0, 4, 4, 2, 1, 3, 0])]
        estimate = loglikelihood(model, requests)[0][0]
        monkeypatch.setattr(likelihood_bound, "DRAWS_PER_REQUEST", 127)
        exact = loglikelihood(model, requests)[0][0]
        assert estimate != exact and estimate == pytest.approx(exact, rel=0.05)

    def test_it_does_not_depend_on_the_batch(self, monkeypatch):
        monkeypatch.setattr(likelihood_bound, "REQUESTS_AT_ONCE", 3)
        model = random_model("denoiser", dtype=torch.float64)
        requests = questions()[::3]
        assert_same_scores(loglikelihood(model, requests), [loglikelihood(model, [each])[0] for each in requests])

        rows = [np.array(context) for context, _ in requests[1:7]]
        unigram = torch.zeros(50, dtype=torch.float64)
        alone = sum(model.evaluate([row], [number], unigram)["loss_bound"] for number, row in enumerate(rows))
        assert float(model.evaluate(rows, range(6), unigram)["loss_bound"]) == pytest.approx(float(alone))

    def test_greedy_is_what_filling_from_left_to_right_gives(self):
        model = random_model("denoiser", dtype=torch.float64)
        row = [model.start_id, 7, 8, *[model.mask_id] * 3]
        for position in range(3, 6):
            row[position] = int(model(torch.tensor([row]))[0, position].argmax())
        filled = row[3:]
        assert max(filled) < 50
        others = [[*filled[:index], (filled[index] + 1) % 50, *filled[index + 1 :]] for index in range(3)]
        scores = loglikelihood(model, [([7, 8], continuation) for continuation in [filled, *others]])
        assert [is_greedy for _, is_greedy in scores] == [True, False, False, False]


def test_a_denoisers_bits_per_byte_are_its_bound_over_the_bytes_of_the_text(workshop, cli):
    with torch.enable_grad():
        run = workshop.trained("denoiser")
    model = raylm.load(run)
    documents = [text[start : start + 4] for text in sentences(30) for start in range(8)]
    corpus = write_jsonl("short.jsonl", documents)
    result = raylm.evaluate(run, f"data.path={corpus}")

    # Each document has five tokens with its end, which are few enough for `loglikelihood` to take all masks.
    end = [model.tokenizer.vocabulary.end_id]
    distinct = sorted(set(documents))
    bounds = dict(
        zip(distinct, model.loglikelihood([([], model.encode(text) + end) for text in distinct]), strict=True)
    )
    nats = -sum(bounds[text][0] for text in documents)
    assert model.is_bound and result["is_bound"]
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / (4 * len(documents)), rel=0.01)
    assert result["loss"] == pytest.approx(np.mean([result[f"mask_{rate}/loss"] for rate in (0.15, 0.5, 0.85)]))

    lines = cli("evaluate", run.path).out.splitlines()
    assert [line.split()[0] for line in lines if "≤" in line] == ["bits_per_byte"]


class TestPairsOfTexts:
    @pytest.fixture(scope="class")
    @classmethod
    def bpe(cls):
        return tokenizers.train_bpe(sentences(50), 320)

    def text(self, tokenizer, published_files=None, **settings):
        model = parse_model_settings({"family": "gpt", **settings})
        return ModelText(tokenizer, Blueprint(model, tokenizer.vocabulary, 24, published_files=published_files))

    def test_trailing_whitespace_moves_to_the_continuation(self, bpe):
        text = self.text(bpe)
        assert len(text.encode(" chases")) == 1
        assert text.encode_pair("the cat ", "chases") == (text.encode("the cat"), text.encode(" chases"))
        assert text.encode_pair("the cat\n ", "x") == (text.encode("the cat"), text.encode("\n x"))
        assert text.encode_pair(" ", "chases") == ([], text.encode(" chases"))

    def test_a_continuation_that_merges_into_its_context_is_still_scored(self, bpe):
        text = self.text(bpe)
        assert text.encode_pair("a dog chase", "s") == (text.encode("a dog chase"), text.encode("s"))

    def test_the_start_token_begins_every_context(self, bpe):
        text = self.text(bpe, start_id=5)
        assert text.encode_pair("a dog", " sees") == ([5, *text.encode("a dog")], text.encode(" sees"))
        assert text.encode_pair("", "a dog") == ([5], text.encode("a dog"))

    def test_a_published_bos_token_stands_only_for_an_empty_context(self, bpe):
        files = {"tokenizer.json": bpe.definition, "tokenizer_config.json": '{"bos_token": "#"}'}
        text = self.text(bpe, files)
        assert (
            text.encode_pair("", "a dog") == text.encode_pair("", "#a dog") == (text.encode("#"), text.encode("a dog"))
        )
        assert text.encode_pair("a", " dog")[0] == text.encode("a")


def test_a_loaded_model_scores_texts_and_ids(workshop, capsys):
    with torch.enable_grad():
        model = raylm.load(workshop.trained("gpt"))
    context, continuation = model.encode("the cat"), model.encode(" sees")
    expected = score_alone(model.module, context, continuation)
    assert_same_scores(model.loglikelihood([("the cat ", "sees"), (context, continuation)]), [expected] * 2, 1e-4)
    assert model.loglikelihood([]) == [] and not model.is_bound

    capsys.readouterr()
    unknown = [model.tokenizer.vocabulary.unknown_id]
    assert model.loglikelihood([("the cat", "§")]) == model.loglikelihood([(context, unknown)])
    assert "lacks characters of 1 request" in capsys.readouterr().err

    for requests in (("ab", "cd"), [("a", "b", "c")], [("a", [1])], [(None, None)], [([1], [10**6])]):
        with pytest.raises(UserError, match="token id"):
            model.loglikelihood(requests)
