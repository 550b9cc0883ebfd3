"""A stage's weights and optimiser state after some step, with the settings and data that they belong to."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from clip_voso.base.console import warn
from clip_voso.base.errors import Damaged, VosoError
from clip_voso.base.migration import CHECKPOINT_VERSION
from clip_voso.base.tensor_files import load_tensors, save_tensors

Scaler = torch.GradScaler | None


class Checkpoint(NamedTuple):
    step: int
    identity: dict[str, Any]
    tensors: dict[str, Tensor]
    version: int = CHECKPOINT_VERSION

    @classmethod
    def of(
        cls,
        step: int,
        identity: dict[str, Any],
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: Scaler = None,
    ) -> "Checkpoint":
        tensors = {f"model.{name}": value for name, value in model.state_dict().items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise VosoError(f"the weights became NaN by step {step}; lower the learning rate or check the loss")
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items() if value is not None}
        for name, value in scaler.state_dict().items() if scaler else ():
            tensors[f"scaler.{name}"] = torch.tensor(value)
        return cls(step, identity, tensors)

    @classmethod
    def read(cls, path: Path, quiet: bool = False) -> "Checkpoint | None":
        if not path.exists():
            return None
        try:
            header, tensors, version = load_tensors(path, "checkpoint", CHECKPOINT_VERSION)
        except Damaged:
            if not quiet:
                warn(f"the checkpoint {path} is damaged and is passed over; its stage starts again")
            return None
        return cls(header["step"], header["identity"], tensors, version)

    def write(self, path: Path) -> None:
        header = {"step": self.step, "identity": self.identity}
        save_tensors(path, "checkpoint", CHECKPOINT_VERSION, self.tensors, header)

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer, scaler: Scaler = None) -> None:
        model.load_state_dict(self._of("model"))
        current, weights = optimizer.state_dict(), optimizer.param_groups[0]["params"]
        for key, value in self._of("optimizer").items():
            index, _, name = key.partition(".")
            if value.ndim:  # Fused kernels need it laid out as its weight is, and files hold it contiguous.
                value = torch.empty_like(weights[int(index)]).copy_(value)
            current["state"].setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(current)
        if scaler and (state := self._of("scaler")):
            scaler.load_state_dict({name: value.item() for name, value in state.items()})

    def _of(self, owner: str) -> dict[str, Tensor]:
        return {key.partition(".")[2]: value for key, value in self.tensors.items() if key.startswith(f"{owner}.")}
