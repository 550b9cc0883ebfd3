"""CoOp's and LoCoOp's checkpoint files."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.base.files import atomic


class _Inert:
    """Takes the place of each class that a checkpoint names, such as its scheduler, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def read_coop_context(path: Path) -> Tensor:
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Inert", (_Inert,), {}), name) for name in named]):
            weights = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
        context = weights.get("ctx", weights.get("prompt_learner.ctx"))
    except (pickle.UnpicklingError, RuntimeError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise VosoError(f"{path} is damaged or is not a CoOp checkpoint ({type(error).__name__})") from error
    if not isinstance(context, Tensor) or context.ndim not in (2, 3) or not context.isfinite().all():
        raise VosoError(f"{path} holds no CoOp context")
    return context.detach().float()


def write_coop_context(path: Path, context: Tensor, epoch: int) -> None:
    checkpoint = {"state_dict": {"ctx": context.cpu().half()}, "epoch": epoch}
    with atomic(path) as scratch, scratch.open("wb") as file:
        torch.save(checkpoint | dict.fromkeys(("optimizer", "scheduler", "val_result")), file)
