"""The GPUs that raylm knows, for `raylm plan --gpu` and as the denominator of MFU. Figures are from the data sheets."""

from typing import NamedTuple

from raylm.errors import UserError

FIRST_BF16_GENERATION = 8


class GPU(NamedTuple):
    name: str
    device_names: tuple[str, ...]  # As torch reports them. Variants of one chip differ in speed.
    memory_gb: int
    half_tflops: float  # Dense products in bf16 or fp16, summed in float32.
    float32_tflops: float
    generation: int  # The major compute capability.

    @property
    def has_bf16(self) -> bool:
        return self.generation >= FIRST_BF16_GENERATION


GPUS = [
    GPU("H200", ("NVIDIA H200",), 141, 989.0, 67.0, 9),
    GPU("H100", ("NVIDIA H100 80GB HBM3",), 80, 989.0, 67.0, 9),
    GPU("H100-PCIe", ("NVIDIA H100 PCIe",), 80, 756.0, 51.0, 9),
    GPU("A100", ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 80, 312.0, 19.5, 8),
    GPU("A100-40GB", ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), 40, 312.0, 19.5, 8),
    GPU("L40S", ("NVIDIA L40S",), 48, 362.0, 91.6, 8),
    GPU("L4", ("NVIDIA L4",), 24, 121.0, 30.3, 8),
    GPU("RTX4090", ("NVIDIA GeForce RTX 4090",), 24, 165.2, 82.6, 8),
    GPU("T4", ("Tesla T4",), 16, 65.0, 8.1, 7),
]
_ALIASES = {"A100-80GB": "A100", "H100-SXM": "H100", "4090": "RTX4090"}


def _normalized(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def lookup(name: str) -> GPU | None:
    """Return the GPU with this short name or device name. Case and punctuation do not matter."""
    for gpu in GPUS:
        aliases = [alias for alias, target in _ALIASES.items() if target == gpu.name]
        if _normalized(name) in map(_normalized, (gpu.name, *gpu.device_names, *aliases)):
            return gpu
    return None


def named(name: str) -> GPU:
    gpu = lookup(name)
    if gpu is None:
        raise UserError(f"Unknown GPU {name}. Choose from {', '.join(known.name for known in GPUS)}.")
    return gpu
