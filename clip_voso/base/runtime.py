"""Where a job runs: its device, its precision and its fellow processes."""

import atexit
import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TypeVar, get_args

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported any later, its default arguments would keep the process group alive.

from clip_voso.base.cores import usable_cores
from clip_voso.base.defaults import Precision
from clip_voso.base.errors import VosoError, unknown

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LAUNCHER_VARIABLES = "WORLD_SIZE", "LOCAL_RANK", "ACCELERATE_", "PMI_SIZE", "OMPI_COMM_", "MV2_COMM_"
# With uneven shards a process may wait this long for the others. A dead one is noticed at once.
PATIENCE = timedelta(hours=3)


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def best_precision(device: torch.device) -> str:
    """The fastest precision that the device has instructions for. Emulated bf16 is ten times slower."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "mps":
        return "fp16"
    return "int8" if has_onednn() else best_floats(device)


def has_onednn() -> bool:
    """Whether this CPU has torch's fast linear kernels, which are x86's alone."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def best_floats(device: torch.device) -> str:
    """What runs beside int8, and in its place where a model is trained."""
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "bf16" if has_avx512 and torch.cpu._is_avx512_bf16_supported() else "fp32"


def launcher_precision() -> str:
    """What `accelerate launch` or its config file asks for."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "auto").lower()
    if asked != "no":
        return asked
    import psutil

    # The launcher also says "no" when it was told nothing, so only its command line shows a wish for fp32.
    typed = psutil.Process(os.getppid()).cmdline()
    return "fp32" if any(word.replace("_", "-").startswith("--mixed-precision") for word in typed) else "auto"


def _disconnect() -> None:
    """Gloo's threads must end before Python does. One that is still freeing a tensor would abort the process."""
    gc.collect()  # A finished trainer may still hold the group, and with it the threads.
    if dist.is_initialized():
        dist.destroy_process_group()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    rank: int = 0
    world_size: int = 1
    compile: bool = False
    portable: bool = False  # Whether the floats beside int8 are fp32 on any machine, as ONNX needs.
    automatic: bool = field(default=False, compare=False)  # Whether the user left the precision to us.
    idle: bool = field(default=False, compare=False)  # Whether models are only opened, so that any precision will do.

    @classmethod
    def single(
        cls, precision: str = "auto", device: torch.device | str | None = None, compile: bool = False
    ) -> "Runtime":
        """This process alone, even inside someone else's distributed job."""
        try:
            device = best_device() if device is None else torch.device(device)
            torch.empty(0, device=device)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise VosoError(f"`device` cannot be {device!r}: {str(error).splitlines()[0]}") from error
        if precision not in get_args(Precision):
            raise unknown("precision", precision, get_args(Precision))
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))  # torch is blind to a container's limit.
        automatic = precision == "auto"
        return cls(device, best_precision(device) if automatic else precision, compile=compile, automatic=automatic)

    @classmethod
    def launched(cls, precision: str = "auto", compile: bool = False) -> "Runtime":
        """This process and any others that `accelerate launch` or `torchrun` started with it."""
        if not any(name.startswith(LAUNCHER_VARIABLES) for name in os.environ):
            return cls.single(precision, compile=compile)  # Importing Accelerate takes longer than scoring an image.
        from accelerate import PartialState

        expected = int(os.environ.get("WORLD_SIZE", 1))
        # Unless told to use the CPU, Accelerate leaves processes without a GPU unconnected.
        on_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or (
            expected > 1 and not torch.cuda.is_available()
        )
        if on_cpu and not dist.is_initialized():
            atexit.register(_disconnect)
        state = PartialState(cpu=on_cpu, timeout=PATIENCE)
        if state.num_processes != expected:
            raise VosoError(f"{expected} processes were launched, but only {state.num_processes} connected")
        precision = launcher_precision() if precision == "auto" else precision
        alone = cls.single(precision, "cpu" if state.device.type == "cpu" else state.device)
        if alone.device.type == "cpu" and "ACCELERATE_MIXED_PRECISION" in os.environ and torch.get_num_threads() == 1:
            torch.set_num_threads(alone.cores)  # `accelerate launch` allows each process a single thread.
        return replace(alone, rank=state.process_index, world_size=state.num_processes, compile=compile)

    @classmethod
    def of(cls, device: "Where", precision: str) -> "Runtime":
        """What the Python API's `device` and `precision` arguments mean."""
        return device if isinstance(device, Runtime) else cls.single(precision, device)

    def preferring(self, precision: str | None) -> "Runtime":
        """In `precision`, if the user left the choice to us and the device has instructions for it."""
        native = {"fp32", self.precision, "fp16" if self.device.type == "cuda" else best_floats(self.device)}
        allowed = self.idle or (self.automatic and precision in native)
        return replace(self, precision=precision) if precision and allowed else self

    def in_floats(self) -> "Runtime":
        """For work that int8 cannot do, such as training a network."""
        return replace(self, precision=next(name for name, dtype in DTYPES.items() if dtype == self.dtype))

    @property
    def dtype(self) -> torch.dtype:
        """Of floating-point work."""
        if self.precision == "int8":
            return torch.float32 if self.portable else DTYPES[best_floats(self.device)]
        return DTYPES[self.precision]

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def batch_size(self, image_size: tuple[int, int]) -> int:
        """Images per forward pass. A CPU is fastest when the activations stay in its cache."""
        at_224 = {"cpu": 8 * min(8, torch.get_num_threads()), "mps": 32}.get(self.device.type, 128)
        return max(1, min(8 * at_224, at_224 * 224 * 224 // (image_size[0] * image_size[1])))

    @property
    def cores(self) -> int:
        """This process's share of the machine's cores."""
        return max(1, min(32, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.device.type != "cuda" or tensor.is_cuda:
            return tensor
        with torch.cuda.device(self.device):  # A new thread would start on GPU 0.
            return tensor.pin_memory()

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a tensor to the device without making the host wait for the GPU."""
        return self.pinned(tensor).to(self.device, non_blocking=self.device.type == "cuda")

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.world_size]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_shares(self, results: Sequence[T]) -> list[T]:
        """Undo `share`: the results of all processes, in the order of the items that were shared out."""
        shares = self.gather(results)
        return [shares[i % self.world_size][i // self.world_size] for i in range(sum(map(len, shares)))]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum `tensor` over the processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def assemble(self, share: torch.Tensor, rows: slice | torch.Tensor, count: int) -> torch.Tensor:
        """The whole tensor of which each process holds some `rows`. Shares may be uneven or empty."""
        if self.world_size == 1:
            return share
        whole = share.new_zeros(count, *share.shape[1:])
        whole[rows] = share
        return self.sum(whole)

    def wait(self) -> None:
        self.gather(None)


Where = Runtime | torch.device | str | None
