"""The baseline of `overhead` for the start-up time: a Ray Train script whose worker does no training.

    python -m benchmarks.empty_trainer FOLDER

The worker writes the time at which it started to the file FOLDER/started_at.
"""

import sys
import time
from pathlib import Path

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def main(folder: str) -> None:
    def record_start() -> None:
        Path(folder, "started_at").write_text(str(time.time()))

    ray.init("local", include_dashboard=False, log_to_driver=False)
    trainer = TorchTrainer(
        record_start, scaling_config=ScalingConfig(num_workers=1), run_config=RunConfig(storage_path=folder)
    )
    trainer.fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
