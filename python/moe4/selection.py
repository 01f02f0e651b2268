"""What this build can run, and on what."""

from typing import NamedTuple

from moe4 import _native
from moe4.spec import LayerSpec, Precision, describe, model_spec


class BuildInfo(NamedTuple):
    version: str
    kernel_version: str  # A digest of the backends' sources.
    cuda_version: str  # Of the compiler; empty in a build without CUDA.
    cuda_targets: str  # Such as "80-real,90a-real,90-virtual".


class Support(NamedTuple):
    backend: str | None  # What a layer would use; None if it would be refused.
    refusals: dict[str, str | None]  # Why each backend cannot run it; None for those that can.


def build_info() -> BuildInfo:
    return BuildInfo(*_native.build)


def support(
    model: str | LayerSpec,
    device: object = "cpu",
    *,
    local_experts: int | None = None,
    activations: Precision = "bf16",
    backend: str | None = None,
    batch_invariant: bool = False,
) -> Support:
    """Say which backends can run a layer, from the code in this binary. The options are Engine's.

    `device` may also name a GPU that is not here, such as "sm_120", or be a DeviceInfo.
    """
    spec = model_spec(model)
    assumed = isinstance(device, str) and device.startswith("sm_")
    info = _native.assume_device(device) if assumed else describe(device)
    options = _native.engine_options(activations, backend, batch_invariant)
    count = spec.experts if local_experts is None else local_experts
    return Support(*_native.support(spec, count, info, options))
