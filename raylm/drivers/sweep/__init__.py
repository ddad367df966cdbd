"""Hyperparameter sweeps: choosing the points to try, running their trials, and picking the best.

A point is one choice of values for the searched settings. A trial is one training run of a point, so a point has
several trials if `sweep.seeds` is above 1.

    driver          a whole sweep, from its space to its summary
    display         what the terminal shows
    datasets        prepares the data of all points, and checks that their scores will compare
    as_begun        finds the data with which a sweep of release 0.1.0 began
    metric_names    refuses a misspelt metric before anything is trained
    points          creates the trials and their jobs; `optuna_search` chooses points from earlier results
    search          records results in the sweep folder and stops trials early; Ray Tune calls it
    trial           trains one point's trials, in a process of the cluster
"""
