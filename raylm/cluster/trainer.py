"""Configures Ray Train for one group of workers. In a run, each of them calls `worker.run_worker`.

Ray Train places the workers and watches their health. raylm itself writes the checkpoints and decides on restarts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raylm.cluster import internals, preflight
from raylm.cluster.resources import WorkerResources
from raylm.errors import UserError
from raylm.storage import Place


class _BareBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs each worker to see the GPUs of the others on its node.

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        preflight.check_worker_gpus(worker_group)


class _BareBackendConfig(BackendConfig):
    """A Ray Train backend that leaves it to the workers to form their process group."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _BareBackend


def build_trainer(
    work: Callable[[str | None], None],
    resources: WorkerResources,
    *,
    workers: int,
    run_folder: Place,
    local_folder: str,
    timeout: float,
) -> DataParallelTrainer:
    """Return a trainer that is ready to `fit`.

    Args:
        work: What each worker runs. It is given the file to pass to `worker.connect_ranks`.
        run_folder: A folder that all nodes share, in which Ray Train keeps its own records.
        local_folder: An empty folder that lasts as long as the workers.
        timeout: How many seconds a collective may take.
    """
    # Ray would retry bugs too, and would never forget a failure. The supervisor decides on restarts instead.
    no_retries: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0, "max_preemption_failures": 0}
    options: dict[str, Any] = {
        "scaling_config": ScalingConfig(
            num_workers=workers,
            use_gpu=resources.on_gpus,
            resources_per_worker=resources.per_worker,
        ),
        "run_config": RunConfig(
            name=run_folder.name,
            storage_path=run_folder.parent.path,
            storage_filesystem=run_folder.filesystem,
            failure_config=FailureConfig(**no_retries),
            callbacks=[internals.skip_controller_teardown()],
        ),
    }

    if not resources.is_private:
        from ray.train.torch import TorchTrainer  # This imports torch.

        from raylm.cluster.torch_backend import PreparingTorchConfig

        rendezvous_file = None  # TorchTrainer forms the process group.
        torch_config = PreparingTorchConfig(timeout_s=math.ceil(timeout))
        # Ray exports its V1 or its V2 trainer under this name, and a type checker may see either.
        torch_trainer: Any = TorchTrainer(partial(work, rendezvous_file), torch_config=torch_config, **options)
        return torch_trainer

    # TorchTrainer forms the process group through torch's rendezvous server, which listens on every address. A private
    # cluster must stay on loopback, so its workers meet in a file. The driver and the controller then need no torch.
    rendezvous_file = f"{local_folder}/rendezvous"
    trainer = DataParallelTrainer(partial(work, rendezvous_file), backend_config=_BareBackendConfig(), **options)
    internals.drop_placement_group_cleaner(trainer)
    return trainer


def refusal_to_start(error: BaseException | None) -> UserError | None:
    """Return the `UserError` with which a backend refused the workers, if that is why `trainer.fit` raised `error`."""
    cause = getattr(error, "controller_failure", None)
    return cause if isinstance(cause, UserError) else None
