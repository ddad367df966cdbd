"""The intervals and verdicts of a comparison, against scipy's own tests and against simulated truths."""

import math
import re

import numpy as np
import pytest
from scipy import stats

from raylm.errors import UserError
from raylm.results.comparison.analysis import analyse
from raylm.results.comparison.intervals import Estimate
from raylm.results.comparison.records import Evidence, Failure, Search
from tests.comparisons import BUDGET, evidence_of, scored_runs

GOOD = [2.00, 2.10, 1.95]
BAD = [2.052, 2.149, 2.001]  # Worse than GOOD on each seed, by less than the seeds differ.
SIMILAR = [2.03, 2.09, 1.97]


def only_verdict(*run_lists, **changes):
    (verdict,) = analyse(evidence_of(*run_lists, **changes)).verdicts
    return verdict


def test_means_and_paired_differences_are_scipys():
    comparison = analyse(evidence_of(scored_runs("bad", BAD), scored_runs("good", GOOD)[::-1]))
    row = comparison.table.set_index("candidate").loc["good"]
    assert (row.ci_low, row.ci_high) == pytest.approx(stats.ttest_1samp(GOOD, 0).confidence_interval())

    verdict = comparison.verdict("bad", "good")
    expected = stats.ttest_rel(BAD, GOOD)
    assert verdict.interval == pytest.approx(expected.confidence_interval())
    assert verdict.p_value == pytest.approx(expected.pvalue)
    assert verdict.winner == "good"
    assert str(verdict) == (
        "At 1e12 FLOPs, good is better than bad by 0.051 bits per byte (95% interval 0.047 to 0.054; 3 paired seeds)."
    )
    with pytest.raises(UserError, match="bad, good"):
        comparison.verdict("good", "other")


def test_candidates_without_common_seeds_get_welchs_interval():
    other = [2.3, 2.31, 2.35, 2.28]
    verdict = only_verdict(scored_runs("a", GOOD), scored_runs("b", other, first_seed=10))
    assert verdict.interval == pytest.approx(stats.ttest_ind(other, GOOD, equal_var=False).confidence_interval())
    assert "unpaired" in verdict.sentence


def test_a_missing_seed_is_left_out_of_the_pairs():
    verdict = only_verdict(scored_runs("a", [*GOOD, 9.0]), scored_runs("b", BAD))
    assert (verdict.winner, verdict.seeds) == ("a", 3)


def test_every_pair_and_budget_widens_the_intervals():
    scores = {"good": GOOD, "bad": BAD, "similar": SIMILAR}
    runs = [scored_runs(name, values, budget=budget) for name, values in scores.items() for budget in (1e12, 4e12)]
    verdict = analyse(evidence_of(*runs)).verdict("good", "bad", 4e12)
    assert verdict.interval == pytest.approx(stats.ttest_rel(BAD, GOOD).confidence_interval(1 - 0.05 / 6))
    assert "At 4e12 FLOPs" in verdict.sentence and "corrected for 6 comparisons" in verdict.sentence


@pytest.mark.parametrize(("effect", "seeds"), [(0.5, 34), (0.8, 15), (1.0, 10), (0.01, None)])
def test_the_seeds_needed_are_those_of_the_power_tables(effect, seeds):
    lead = Estimate(mean=effect, seeds=3, standard_error=1 / math.sqrt(3), degrees_of_freedom=2, is_paired=True)
    assert lead.seeds_needed() == seeds


def test_the_advised_seeds_find_the_difference_four_times_in_five():
    verdict = only_verdict(scored_runs("a", GOOD), scored_runs("b", SIMILAR))
    assert verdict.winner is None
    assert "no detectable difference" in verdict.sentence and f"{verdict.seeds_needed} seeds" in verdict.sentence
    differences = np.subtract(SIMILAR, GOOD)
    draws = np.random.default_rng(0).normal(differences.mean(), differences.std(ddof=1), (4000, verdict.seeds_needed))
    assert np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05) == pytest.approx(0.81, abs=0.03)


def simulate(generator, means, noises, seeds=3):
    luck_of_seed = generator.normal(0, 0.02, seeds)
    scores = [generator.normal(mean + luck_of_seed, noise) for mean, noise in zip(means, noises, strict=True)]
    return analyse(evidence_of(*(scored_runs(str(number), values) for number, values in enumerate(scores)))).verdicts


def test_a_candidate_beats_its_own_copy_at_most_4_times_in_40():
    generator = np.random.default_rng(0)
    has_winner = [simulate(generator, [2, 2], [0.01, 0.01])[0].winner is not None for _ in range(400)]
    assert sum(has_winner[:40]) <= 4
    assert 0.02 < np.mean(has_winner) < 0.08


def test_equal_candidates_with_unequal_noise_rarely_have_any_winner():
    generator = np.random.default_rng(0)
    draws = [simulate(generator, [2] * 4, [0.002, 0.002, 0.01, 0.1]) for _ in range(150)]
    assert np.mean([any(verdict.winner for verdict in verdicts) for verdicts in draws]) < 0.09


def test_a_true_difference_is_found_and_the_printed_interval_agrees_with_the_verdict():
    generator = np.random.default_rng(0)
    verdicts = [simulate(generator, [2, 2.003], [0.001, 0.001], seeds=5)[0] for _ in range(200)]
    assert 0.88 < np.mean([verdict.winner == "0" for verdict in verdicts]) < 0.99  # The t test's power here is 0.94.
    for verdict in verdicts:
        printed_low = float(re.search(r"interval (\S+) to", verdict.sentence)[1])
        assert printed_low != 0
        assert (printed_low > 0) == (verdict.p_value < 0.05) == (verdict.winner is not None)


def test_a_bound_can_win_but_never_lose():
    wins = only_verdict(scored_runs("bound", GOOD, is_bound=True), scored_runs("exact", BAD))
    assert wins.winner == "bound" and "even its upper bound" in wins.sentence
    for is_bound in (False, True):
        for scores in (BAD, SIMILAR):
            behind = only_verdict(scored_runs("a", GOOD, is_bound=is_bound), scored_runs("b", scores, is_bound=True))
            assert (behind.outcome, behind.winner, behind.seeds_needed) == ("bound", None, None)


def test_one_seed_gives_no_interval_and_no_winner():
    comparison = analyse(evidence_of(scored_runs("a", [2.0]), scored_runs("b", [3.0, 3.1])))
    (verdict,) = comparison.verdicts
    assert (verdict.outcome, verdict.winner, verdict.interval) == ("one_seed", None, None)
    assert comparison.table.ci_low.isna().tolist() == [True, False]
    assert "compare.seeds" in comparison.notes[0]


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (GOOD, GOOD, "probably the same model"),
        (GOOD, [score + 1e-13 * seed for seed, score in enumerate(GOOD)], "probably the same model"),
        ([2.0] * 3, [2.1] * 3, "noise is unknown"),
    ],
)
def test_differences_that_never_vary_give_no_winner(one, other, message):
    verdict = only_verdict(scored_runs("a", one), scored_runs("b", other))
    assert (verdict.outcome, verdict.winner, verdict.interval) == ("no_variance", None, None)
    assert message in verdict.sentence


def test_a_candidate_that_diverged_on_a_seed_can_lose_but_not_win():
    ahead = only_verdict(scored_runs("a", [*GOOD, math.nan]), scored_runs("b", [*BAD, 2.0]))
    assert (ahead.outcome, ahead.winner) == ("diverged", None)
    assert "a diverged on 1 of 4 seeds" in ahead.sentence

    failure = Failure(candidate="b", kind="diverged", reason="The loss is nan", budget=BUDGET, seed=3)
    comparison = analyse(evidence_of(scored_runs("a", [*GOOD, 2.0]), scored_runs("b", BAD), failures=[failure]))
    assert comparison.verdicts[0].winner == "a"
    assert comparison.table.diverged_seeds.tolist() == [0, 1]
    assert comparison.notes == ["b at 1e12 FLOPs diverged on seed 3. The loss is nan."]


@pytest.mark.parametrize(("at_edge", "is_in_sentence"), [("a", False), ("b", True)])
def test_a_rate_at_an_edge_qualifies_a_loss(at_edge, is_in_sentence):
    search = Search(candidate=at_edge, budget=BUDGET, scores={0.003: 2.2, 0.01: 2.1}, lr=0.01, is_at_edge=True)
    comparison = analyse(evidence_of(scored_runs("a", GOOD), scored_runs("b", BAD), searches=[search]))
    assert ("edge" in comparison.verdicts[0].sentence) == is_in_sentence
    assert "edge" in comparison.notes[0]


def test_unequal_spending_is_named():
    assert (
        "a spent 30% more FLOPs" in only_verdict(scored_runs("a", GOOD, flops=1.3e12), scored_runs("b", BAD)).sentence
    )
    timed = [scored_runs("a", GOOD, budget=10, flops=5e12), scored_runs("b", BAD, budget=10, flops=1e12)]
    comparison = analyse(evidence_of(*timed, unit="seconds"))
    assert comparison.verdicts[0].sentence.startswith("At 10 seconds") and "spent" not in repr(comparison)
    assert comparison.table.flops.tolist() == [5e12, 1e12]


def test_the_searches_choose_the_size_and_not_the_scores():
    runs = [scored_runs("a", GOOD, size="small"), scored_runs("a", BAD, size="large", parameters=900_000)]
    searches = [
        Search(candidate="a", budget=BUDGET, size=size, scores={0.01: score, 0.1: None}, lr=0.01)
        for size, score in (("small", 2.2), ("large", 2.1))
    ]
    comparison = analyse(evidence_of(*runs, searches=searches))
    assert comparison.table["size"].tolist() == ["large"]
    assert len(comparison.ladder) == 2
    assert "is its largest" in comparison.notes[0]
    assert "flatters" in analyse(evidence_of(*runs)).notes[0]


def test_every_candidate_without_a_score_is_accounted_for():
    refusal = Failure(candidate="leaky", kind="refused", reason="It sees later tokens.")
    comparison = analyse(evidence_of(scored_runs("a", GOOD), candidates=["a", "leaky", "slow"], failures=[refusal]))
    assert comparison.verdicts == []
    assert comparison.notes == ["leaky was refused. It sees later tokens.", "slow has no finished run at 1e12 FLOPs."]
    assert "nothing to compare" in repr(analyse(Evidence(candidates=["a"], runs=[])))


def test_a_seed_cannot_count_twice():
    with pytest.raises(ValueError, match="two runs with one seed"):
        analyse(evidence_of(scored_runs("a", GOOD), scored_runs("a", GOOD)))
