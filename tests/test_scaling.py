"""`raylm.fit_scaling`, and what a comparison concludes from a ladder of sizes."""

import dataclasses
import io
import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import raylm
from raylm.errors import UserError
from raylm.results import scaling_solver
from raylm.results.comparison.analysis import analyse
from raylm.results.scaling import COEFFICIENTS, COLUMNS
from tests.comparisons import LADDER_BUDGETS, LAWS, SIZES, flops_per_token, ladder_evidence, true_loss
from tests.support import shared

LAW = (400, 2000, 1.8, 0.35, 0.37)


def grid(noise=0.0, seed=0, sizes=(1e7, 4e7, 2e8, 1e9), lengths=(2e8, 1e9, 5e9, 3e10)):
    frame = pd.DataFrame(itertools.product(sizes, lengths), columns=["parameters", "tokens"])
    luck = np.exp(noise * np.random.default_rng(seed).normal(size=len(frame)))
    return frame.assign(loss=true_loss(LAW, frame.parameters, frame.tokens) * luck)


def test_it_reproduces_epochs_fit_of_chinchilla_and_its_intervals():
    points = pd.read_csv(shared("data/scaling/chinchilla_points.csv"))
    law = raylm.fit_scaling(points[points.excluded == 0])
    assert (law.E, law.alpha, law.beta) == pytest.approx((1.81724, 0.34731, 0.36718), abs=0.001)
    assert pytest.approx((477.84, 2143.86), rel=0.01) == (law.A, law.B)
    assert law.intervals["E"] == pytest.approx((1.769, 1.871), abs=0.01)
    assert law.intervals["alpha"] == pytest.approx((0.317, 0.373), abs=0.005)
    assert law.intervals["beta"] == pytest.approx((0.331, 0.415), abs=0.005)


def test_it_recovers_an_exact_law_and_its_best_size():
    law = raylm.fit_scaling(grid(), resamples=100)
    assert law.coefficients == pytest.approx(LAW, rel=1e-4)
    assert law.predict([1e10], [1e12]) == pytest.approx([true_loss(LAW, 1e10, 1e12)])

    sizes = np.geomspace(1e8, 1e11, 20_000)
    best = sizes[true_loss(LAW, sizes, 1e21 / (6 * sizes)).argmin()]
    assert law.best_size(1e21) == pytest.approx((best, 1e21 / (6 * best)), rel=1e-3)
    assert "alpha" in repr(law) and "alpha" in law._repr_html_()


def test_one_wild_run_hardly_moves_the_fit():
    frame = grid()
    frame.loc[5, "loss"] *= 2
    assert raylm.fit_scaling(frame, resamples=0).alpha == pytest.approx(LAW[3], abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_gets_as_low_as_scipy_on_a_resample(seed):
    frame = grid(noise=0.01, seed=seed)
    points = scaling_solver.Points(*np.log(frame.to_numpy().T))
    counts = np.random.default_rng(seed).multinomial(len(frame), np.full(len(frame), 1 / len(frame))).astype(float)
    start = scaling_solver.best_solution(points)
    (solution,), _ = scaling_solver.minimise(points, start[None], counts[None])

    def objective(candidate):
        law = scaling_solver.coefficients(points, candidate)
        errors = np.log(true_loss(law, frame.parameters.to_numpy(), frame.tokens.to_numpy())) - points.log_loss
        return 1e6 * counts @ special.huber(1e-3, errors)

    bounds = [(-30, 10), (-30, 10), (0, None), (0, 3), (0, 3)]
    options = {"ftol": 1e-14, "gtol": 1e-10, "maxiter": 500}
    plain = min(optimize.minimize(objective, at, bounds=bounds, options=options).fun for at in (start, solution))
    assert objective(solution) <= plain * (1 + 1e-5)


def test_copies_of_a_run_narrow_the_intervals_only_if_they_pass_for_independent():
    frame = grid(noise=0.005).reset_index(names="run")
    copied = pd.concat([frame] * 9)

    def width(frame, **options):
        low, high = raylm.fit_scaling(frame, resamples=200, **options).intervals["alpha"]
        return high - low

    assert width(copied, run_column="run") == pytest.approx(width(frame), rel=0.3)
    assert width(copied) < width(frame) / 2


def test_too_few_runs_give_a_law_without_intervals():
    law = raylm.fit_scaling(grid(noise=0.005).assign(run=lambda frame: frame.parameters), run_column="run")
    assert law.intervals == {}
    assert "4 independent runs" in repr(law)


def test_a_law_without_a_floor_says_so():
    frame = grid()
    law = raylm.fit_scaling(frame.assign(loss=frame.loss - 2.0), resamples=0)
    assert law.E == 0
    assert "no floor" in law.notes[0]


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_law():
    frame = grid(noise=0.005)
    saved = "\ufeff" + frame.assign(remark="fine").to_csv(index=False, lineterminator="\r\n") + ",,,\r\n\r\n"
    expected = raylm.fit_scaling(frame, resamples=0).coefficients
    for given in (pd.read_csv(io.BytesIO(saved.encode()), dtype=str), frame.to_dict("records"), frame[::-1]):
        assert raylm.fit_scaling(given, resamples=0).coefficients == pytest.approx(expected, rel=1e-4)


def proportional():
    sizes = np.geomspace(1e7, 1e9, 8)
    return {"parameters": sizes, "tokens": 20 * sizes, "loss": true_loss(LAW, sizes, 20 * sizes)}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ("runs.csv", "read_csv"),
        (grid().rename(columns={"parameters": "N"}), "column named 'parameters'.*'N', 'tokens'"),
        (pd.concat([grid(), grid().loss], axis=1), "'loss', and found 2"),
        (pd.DataFrame(columns=COLUMNS), "0 model sizes"),
        (grid().assign(loss=[np.nan] + [2.0] * 15), "'loss'.*row 0 has nan"),
        (grid().assign(loss=np.inf), "16 rows"),
        (grid().assign(tokens=0), "'tokens'.*positive"),
        (grid().assign(parameters="124M"), "'124M'"),
        (grid(sizes=(1e7, 1.001e7, 1e8)), "2 model sizes"),
        (grid(lengths=(1e9,)), "1 token count,"),
        (grid().iloc[[0, 1, 5, 10, 15] * 3], "5 combinations"),
        (proportional(), "cannot be told apart"),
        (grid().assign(loss=2.0), "does not fall"),
        (grid().assign(loss=lambda frame: frame.loss + 0.5 * np.log(frame.parameters)), "fall with more parameters"),
    ],
)
def test_a_frame_that_cannot_determine_a_law_is_refused(frame, message):
    with pytest.raises(UserError, match=message):
        raylm.fit_scaling(frame)


def test_too_few_resamples_are_refused():
    with pytest.raises(UserError, match="at least 100"):
        raylm.fit_scaling(grid(), resamples=10)


@pytest.fixture(scope="module")
def ladder():
    return analyse(ladder_evidence(noise=0.001))


def true_best(law, budget):
    """The best size and its loss, by trying very many sizes."""
    sizes = np.geomspace(1e4, 1e8, 5000)
    losses = true_loss(law, sizes, budget / flops_per_token(sizes))
    return sizes[losses.argmin()], losses.min()


def test_a_ladder_gives_each_candidate_its_law_and_best_size(ladder):
    for candidate, truth in LAWS.items():
        fit = ladder.scaling.fits[candidate]
        assert (fit.law.alpha, fit.law.beta) == pytest.approx(truth[3:], abs=0.03)
        assert fit.law.runs == 3 * len(SIZES)  # The trunks, and not their branches.
        assert list(fit.law.intervals) == list(COEFFICIENTS)
        best = fit.best_size(LADDER_BUDGETS[1])
        assert best.parameters == pytest.approx(true_best(truth, LADDER_BUDGETS[1])[0], rel=0.05)
        assert best.interval.low < best.parameters < best.interval.high
        assert not best.is_extrapolated and fit.best_size(1e17).is_extrapolated
    assert "including the embeddings" in repr(ladder)
    json.dumps(ladder.to_dict(), allow_nan=False)


def test_the_crossing_is_where_the_true_laws_cross(ladder):
    def gap(log_budget):
        return true_best(LAWS["early"], np.exp(log_budget))[1] - true_best(LAWS["late"], np.exp(log_budget))[1]

    truth = np.exp(optimize.brentq(gap, np.log(1e13), np.log(1e15)))
    (crossing,) = ladder.scaling.crossings
    assert (crossing.better_below, crossing.better_above) == ("early", "late")
    assert truth / 1.3 < crossing.low < truth < crossing.high < truth * 1.3
    assert not crossing.is_extrapolated


def test_copies_of_a_candidate_get_no_certain_crossing():
    comparison = analyse(ladder_evidence(dict.fromkeys("abc", LAWS["early"])))
    assert comparison.scaling.crossings
    assert all(None in (crossing.low, crossing.high) for crossing in comparison.scaling.crossings)


def test_the_largest_size_is_really_held_out():
    evidence = ladder_evidence({"early": LAWS["early"]}, seeds=1, noise=0)
    runs = [
        dataclasses.replace(run, bits_per_byte=1.25 * run.bits_per_byte) if run.parameters == SIZES[-1] else run
        for run in evidence.runs
    ]
    fit = analyse(dataclasses.replace(evidence, runs=runs)).scaling.fits["early"]
    assert [check.error for check in fit.held_out] == pytest.approx([1 / 1.25 - 1] * 3, abs=1e-3)
    assert "by up to 20.0%" in fit.sentence()


def test_a_short_ladder_says_what_it_lacks():
    one_law = {"early": LAWS["early"]}
    assert "untested" in analyse(ladder_evidence(one_law, SIZES[:3], seeds=1)).scaling.fits["early"].sentence()

    comparison = analyse(ladder_evidence(budgets=[1e13]))
    assert "4 combinations" in comparison.scaling.unfitted["late"]
    assert comparison.verdict("early", "late").winner == "early"


def test_sizes_that_take_equal_time_have_no_best_size():
    evidence = ladder_evidence(seeds=1)
    runs = [dataclasses.replace(run, seconds=run.tokens / 1e4) for run in evidence.runs]
    comparison = analyse(dataclasses.replace(evidence, runs=runs, unit="seconds"))
    assert "no best size" in comparison.scaling.sentences[0]
    assert comparison.to_dict()["scaling"]["fits"]["early"]["best_sizes"] == []
