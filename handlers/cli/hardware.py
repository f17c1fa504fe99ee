"""Instance selection from the platform's hardware list and the size of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from handlers.cli.console import CommandError
from handlers.settings import Settings

if TYPE_CHECKING:
    from huggingface_hub import InferenceEndpoint, InferenceEndpointHardware, ModelInfo

GB = 10**9
# Selected without `--gpu`. The T4 lacks native bfloat16, and the containers' torch 2.5 and 2.6
# have no kernels for GPUs newer than Hopper.
DEFAULT_GPU_TYPES = tuple(
    f"nvidia-{name}" for name in ("l4", "a10g", "l40s", "a100", "h100", "h200")
)


@dataclass(frozen=True)
class HardwareRequest:
    accelerator: str  # "gpu" or "cpu"
    instance_type: str | None  # None selects by model size.
    unit_count: int | None  # GPUs or vCPUs per replica. None selects by model size.

    @classmethod
    def from_options(
        cls, gpu: str | None, num_gpus: int | None, cpu: bool, num_cpus: int | None
    ) -> "HardwareRequest":
        if not cpu and num_cpus is None:
            return cls("gpu", gpu, num_gpus or 1)
        if gpu or num_gpus:
            raise CommandError("--cpu and --num-cpus cannot be combined with --gpu or --num-gpus")
        return cls("cpu", None, num_cpus)

    @property
    def is_gpu(self) -> bool:
        return self.accelerator == "gpu"

    @property
    def count_option(self) -> str:
        return f"--num-{self.accelerator}s"


@dataclass(frozen=True)
class Placement:
    region: str | None  # None if the endpoint stays in a region that the platform chose.
    current_type: str | None = None  # The instance type of the endpoint that is being updated.
    current_size: str | None = None  # Its size, or None if it moves to another region.

    @classmethod
    def from_endpoint(cls, endpoint: "InferenceEndpoint | None", region: str | None) -> "Placement":
        if endpoint is None:
            return cls(region)
        compute = endpoint.raw["compute"]
        if region not in (None, compute.get("geoRegion")):
            return cls(region, compute["instanceType"])
        return cls(compute.get("geoRegion"), compute["instanceType"], compute["instanceSize"])


def estimate_weight_bytes(model_info: "ModelInfo") -> int:
    """Return 2 bytes per parameter if the Hub has a parameter count, else the weight file size."""
    if model_info.safetensors:
        return 2 * model_info.safetensors.total
    files = [(PurePosixPath(file.rfilename), file.size or 0) for file in model_info.siblings or ()]
    return max(
        sum(size for path, size in files if path.suffix == suffix and len(path.parts) == 1)
        for suffix in (".safetensors", ".bin")
    )


def estimate_loaded_bytes(weight_bytes: int, settings: Settings, request: HardwareRequest) -> int:
    """Scale the size of 16-bit weights to `load_bits` or `dtype`."""
    if settings.load_bits < 16:
        return weight_bytes * settings.load_bits // 16
    # `auto` is float32 on a CPU without bfloat16, and the hardware list has no CPU features.
    is_float32 = settings.dtype == "float32" or (settings.dtype == "auto" and not request.is_gpu)
    return 2 * weight_bytes if is_float32 else weight_bytes


def select_hardware(
    hardware_list: Sequence["InferenceEndpointHardware"],
    request: HardwareRequest,
    loaded_bytes: int,
    placement: Placement,
) -> "InferenceEndpointHardware":
    """Return the cheapest deployable instance that matches `request` and fits the model."""
    candidates = _filter_by_request(hardware_list, request)
    # The margin is for a KV cache and encoder activations. An explicit choice may go without it.
    is_explicit = request.instance_type if request.is_gpu else request.unit_count
    required_bytes = loaded_bytes if is_explicit else 1.2 * loaded_bytes + 4 * GB
    fitting = [item for item in candidates if get_memory_gb(item) * GB >= required_bytes]
    if not fitting:
        largest = max(candidates, key=get_memory_gb)
        alternative = "--gpu" if request.is_gpu else "load_bits"
        raise CommandError(
            f"the model needs about {required_bytes / GB:.0f} GB, but {largest.id} has "
            f"{get_memory_gb(largest):g} GB; increase {request.count_option} or set {alternative}"
        )
    causes = []
    for item in sorted(fitting, key=lambda item: item.price_per_hour):
        if not (cause := _find_unavailability_cause(item, placement)):
            return item
        causes.append(f"{item.id} {cause}")
    raise CommandError(
        f"no matching instance can be deployed: {'; '.join(causes)}. "
        "`hf endpoints hardware` lists the alternatives"
    )


def get_memory_gb(hardware: "InferenceEndpointHardware") -> float:
    """Return the total GPU memory of a replica, or the RAM of a CPU instance."""
    return hardware.gpu_memory_gb or hardware.memory_gb or 0


def _filter_by_request(
    hardware_list: Sequence["InferenceEndpointHardware"], request: HardwareRequest
) -> list["InferenceEndpointHardware"]:
    candidates = [item for item in hardware_list if item.accelerator == request.accelerator]
    listed_types = ", ".join(sorted({item.instance_type for item in candidates})) or "none"
    if request.is_gpu:
        allowed_types = (request.instance_type,) if request.instance_type else DEFAULT_GPU_TYPES
        candidates = [item for item in candidates if item.instance_type in allowed_types]
    if not candidates:
        raise CommandError(
            f"--{request.accelerator}: the platform has no {request.instance_type or 'default'} "
            f"instance; its types are {listed_types}"
        )
    counts = {item.id: item.num_cpus or item.num_accelerators for item in candidates}
    if request.unit_count and request.unit_count not in counts.values():
        raise CommandError(
            f"{request.count_option} {request.unit_count}: no such size of "
            f"{request.instance_type or 'instance'}; expected one of {sorted(set(counts.values()))}"
        )
    return [item for item in candidates if request.unit_count in (None, counts[item.id])]


def _find_unavailability_cause(
    hardware: "InferenceEndpointHardware", placement: Placement
) -> str | None:
    is_current_type = hardware.instance_type == placement.current_type
    if is_current_type and hardware.instance_size == placement.current_size:
        return None  # The endpoint keeps its instance, so it needs no new capacity.
    if hardware.deprecated:
        return "is deprecated"
    regions = [name for name, status in hardware.regions.items() if status != "not_available"]
    if not regions or placement.region not in (None, *regions):
        return f"is not available in {placement.region or 'any region'}"
    # The usage of the current type includes the replicas that the update releases.
    used_count = 0 if is_current_type else hardware.used_accelerators
    if used_count + hardware.num_accelerators > hardware.max_accelerators:
        return (
            f"exceeds the quota ({hardware.used_accelerators} of {hardware.max_accelerators} used)"
        )
    return None
