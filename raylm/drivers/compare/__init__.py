"""`raylm compare`: is one architecture better than another at the same budget?

An *entrant* is one candidate at one size, and a *cell* is an entrant at one budget. Each cell searches its learning
rate on the validation split, and then trains fresh seeds that are scored on the test split. Each of those runs is a
*trial*. `raylm.results.comparison` turns their scores into verdicts.

    driver     a whole comparison, from its study to its results
    entrants   prepares each entrant's data, measures its model, and refuses one that sees the future
    same_text  gives an entrant with its own tokenizer the same held-out text
    imports    finds the files that a user's model imports, so that editing one of them counts as a change
    rates      which learning rates to try
    schedule   which trials the cells need, given those that have ended, and which of them can start
    trials     turns a trial into a job, and its finished run into scores
    search     hands the trials to Ray Tune, as a sweep does
    evidence   collects the scores and the caveats for analysis
    display    what the terminal shows
"""
