"""Made-up evidence for the tests of a comparison's analysis, with a known truth behind it."""

import numpy as np

from raylm.results.comparison.records import Evidence, ScoredRun, Search

BUDGET = 1e12
SIZES = (100_000, 250_000, 600_000, 1_500_000)
LADDER_BUDGETS = (1e13, 4e13, 1.6e14)
# A, B, E, alpha and beta. The second law is worse at small budgets and better at large ones.
LAWS = {"early": (30, 60, 1.2, 0.34, 0.30), "late": (42, 84, 0.9, 0.34, 0.30)}


def scored_runs(candidate, scores, first_seed=0, **changes):
    fields = {"budget": BUDGET, "seconds": 10.0, "parameters": 100_000, "tokens": 1_000_000, "lr": 0.01} | changes
    fields.setdefault("flops", fields["budget"])
    return [
        ScoredRun(candidate=candidate, seed=seed, bits_per_byte=float(score), **fields)
        for seed, score in enumerate(scores, first_seed)
    ]


def evidence_of(*run_lists, **changes):
    runs = [run for run_list in run_lists for run in run_list]
    return Evidence(**{"candidates": list(dict.fromkeys(run.candidate for run in runs)), "runs": runs} | changes)


def true_loss(law, parameters, tokens):
    a, b, e, alpha, beta = law
    return e + a / parameters**alpha + b / tokens**beta


def flops_per_token(parameters):
    return 2 * parameters**1.08  # Not the usual 6 for each parameter, so that a fit must measure it.


def ladder_evidence(laws=LAWS, sizes=SIZES, budgets=LADDER_BUDGETS, seeds=3, noise=0.002, random_seed=0):
    """Runs that follow the laws. The budgets of a size and seed branch from one trunk, and share most of its luck."""
    generator = np.random.default_rng(random_seed)
    run_lists = []
    searches = []
    for candidate, law in laws.items():
        for parameters in sizes:
            trunk_luck = generator.normal(size=seeds)
            for budget in budgets:
                cell = {"budget": budget, "size": f"{parameters // 1000}k"}
                tokens = round(budget / flops_per_token(parameters))
                loss = true_loss(law, parameters, tokens)
                scores = loss * np.exp(noise * (0.8 * trunk_luck + 0.6 * generator.normal(size=seeds)))
                for seed, score in enumerate(scores):
                    shape = {"parameters": parameters, "tokens": tokens, "trunk": f"{candidate}-{parameters}-{seed}"}
                    run_lists.append(scored_runs(candidate, [score], seed, **cell, **shape))
                trials = {0.003: loss + 0.1, 0.01: loss, 0.03: loss + 0.2}
                searches.append(Search(candidate=candidate, scores=trials, lr=0.01, **cell))
    return evidence_of(*run_lists, searches=searches)
