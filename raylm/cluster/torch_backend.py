"""Ray Train's torch backend, with raylm's preparations before it forms the process group. This imports torch."""

from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from raylm.cluster import preflight

_TorchBackend: Any = TorchConfig().backend_cls


class _PreparingBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        preflight.check_worker_gpus(worker_group)
        worker_group.execute(preflight.bind_gloo_to_ray_address)
        super().on_start(worker_group, backend_config)


class PreparingTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _PreparingBackend
