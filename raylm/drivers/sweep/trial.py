"""One point's trials, trained in a thread that reports to Tune and is never killed by it.

A trial that Tune kills can leak its workers' resources and hang the sweep. This one is asked to stop, and does.
"""

import queue
import threading
import traceback
from collections.abc import Callable
from typing import Any

from raylm.artifacts.job import Job
from raylm.drivers.pretraining import Train, train_to_end
from raylm.errors import Diverged, RaylmError, Stopped, UserError
from raylm.storage.lock import locked_in_turn
from raylm.training.events import Event, Recorded, Started, Stepped, WorkersPlaced

News = dict[str, Any]  # "trial" names it, "share" asks for a judgement, and the rest are fields of `Trial`.


class PointRunner:
    def __init__(self, jobs: list[Job], metric: str, is_judged: bool, train: Train) -> None:
        self.jobs, self.metric, self.train = jobs, metric, train
        self.judged = jobs[0] if is_judged else None
        self.news: queue.Queue[News] = queue.Queue()
        self.stop, self.may_go_on = threading.Event(), threading.Event()
        self.progress: News = {}
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def next_news(self) -> News:
        """Being asked again means that the last judgement was passed. It returns soon, so that Tune can stop it."""
        if self.news.empty():
            self.may_go_on.set()
        try:
            return self.news.get(timeout=1.0)
        except queue.Empty:
            return dict(self.progress) or {"waiting": True}

    def close(self) -> None:
        self.stop.set()
        self.may_go_on.set()
        self.thread.join()

    def _run(self) -> None:
        for job in self.jobs:
            self.progress = {"trial": job.run.place.name}
            try:
                with locked_in_turn(job.run.place):  # The trial of a killed sweep may take a moment to die.
                    if not job.run.report:  # One may have ended before the ledger of a killed sweep heard of it.
                        train_to_end(job, self.train, self._listener(job), self.stop)
                outcome = self._result(job)
            except Stopped:
                break
            except RaylmError as error:
                outcome = {"status": "diverged" if isinstance(error, Diverged) else "failed", "reason": _brief(error)}
            except Exception as error:
                (job.run.place / "error.txt").write(traceback.format_exc().encode())
                outcome = {"status": "failed", "reason": f"{type(error).__name__}: {error} (see its error.txt)"}
            self.news.put(self.progress | outcome)
        self.news.put({"done": True})

    def _listener(self, job: Job) -> Callable[[Event], None]:
        steps = 1

        def hear(event: Event) -> None:
            nonlocal steps
            match event:
                case Started():
                    steps = event.steps
                    flops = event.flops_per_token * event.tokens_per_step * steps
                    self.progress |= {"parameters": event.parameters, "flops": flops}
                case WorkersPlaced(group):
                    self.progress["group"] = group
                case Stepped(step):
                    self.progress["steps"] = step
                case Recorded(record) if "val/loss" in record and self.metric in record:
                    self.progress |= {"steps": record["step"], "score": record[self.metric]}
                    if job is self.judged and 0 < record["step"] < steps:
                        self._await_judgement(record["step"] / steps)

        return hear

    def _await_judgement(self, share: float) -> None:
        self.news.put(self.progress | {"share": share})
        self.may_go_on.clear()
        while not self.stop.is_set() and not self.may_go_on.wait(0.05):
            pass

    def _result(self, job: Job) -> News:
        report = job.run.report
        if report["status"] == "diverged":
            raise Diverged(report["reason"])
        last = job.run.metrics[-1] | {f"val/{key}": value for key, value in (report["val"] or {}).items()}
        if self.metric not in last:
            raise UserError(f"There is no metric {self.metric}. Choose from {', '.join(last)}.")
        sizes = {key: report[key] for key in ("steps", "parameters", "flops")}
        return {"status": "completed", "score": last[self.metric], **sizes}


def _brief(error: Exception) -> str:
    """Of a worker's traceback, the first and the last line."""
    lines = str(error).strip().splitlines()
    return " ".join(dict.fromkeys([lines[0], lines[-1]]))
