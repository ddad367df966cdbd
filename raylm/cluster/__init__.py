"""Runs work on Ray. No other package imports Ray, and this one imports it only once a command needs it.

Start with `session.Cluster`, which starts or joins a cluster. Sweeps also use `tuning.tune` and `asha.Asha`. Callers
hand over functions and jobs, so nothing here depends on a driver.

    mapping      Ray Data and Ray tasks, for preparing data and for evaluation
    resources    how many workers a run gets, and what each of them reserves
    supervisor   restarts a run's workers after a failure or a change in the cluster
    trainer      one group of Ray Train workers; `worker` is the code that each of them runs
    preflight    checks a node's GPU and chooses gloo's interface; `torch_backend` makes Ray Train do both
    probing      runs the tests of `raylm check` on each kind of node, and on a group of workers
    spot         a program that turns EC2's spot notice into a drain of its node
    mailbox      carries messages between the workers and the driver
    logs         keeps Ray's log records off the screen
    environment  the environment variables that configure Ray
    internals    everything that depends on Ray's private interfaces; `reaper` is a script that it starts
"""
