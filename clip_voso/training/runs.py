"""A run's folder: its lock, recipe, metrics log and checkpoint. The detector file marks it as finished."""

import json
import math
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from clip_voso.base.console import say
from clip_voso.base.errors import VosoError
from clip_voso.base.files import load_tensors, save_tensors, write_text
from clip_voso.base.runtime import Runtime
from clip_voso.base.settings import Settings

DETECTOR_FILE = "detector.safetensors"
CHECKPOINT_VERSION = 1
SECONDS_BETWEEN_CHECKPOINTS = 10


class Run:
    def __init__(self, folder: Path, recipe: Settings, runtime: Runtime, overwrite: bool, trackers: Any) -> None:
        self.folder, self.recipe, self.runtime, self.overwrite = folder, recipe, runtime, overwrite
        self.scratch = folder / ".clip-voso-unfinished"
        self.data: dict[str, Any] = {}  # What the learner adds to tell this run from another.
        self._trackers = trackers
        self._log = folder / "metrics.jsonl"
        self._pending: list[tuple[int, Tensor, float]] = []
        self._saved_at = time.monotonic()

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer, stage: str = "train") -> int:
        """Load this run's checkpoint of `stage`, if there is one, and return the number of steps done."""
        self._model, self._optimizer, self._stage = model, optimizer, stage
        done = 0
        if (found := self._checkpoint(stage)) is not None:
            tensors, done = found
            model.load_state_dict({k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")})
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in tensors.items():
                if key.startswith("optimizer."):
                    _, index, name = key.split(".")
                    state.setdefault(int(index), {})[name] = value
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
            say(f"resuming from step {done}")
        self.runtime.wait()  # No process may write a checkpoint before all have read this one.
        if self.runtime.is_main:
            lines = self._log.read_text().splitlines(keepends=True) if self._log.exists() else []
            rows = [(line, json.loads(line)) for line in lines if line.endswith("\n")]
            kept = [line for line, row in rows if row["stage"] != stage or row["step"] <= done]
            write_text(self._log, "".join(kept))
            write_text(self.folder / "recipe.toml", self.recipe.to_toml())
        return done

    def refuse_other_settings(self) -> None:
        """Fail before any long work if the folder holds another unfinished run."""
        for path in self.scratch.glob("[!.]*.safetensors"):
            self._checkpoint(path.stem)
        self.runtime.wait()

    def record(self, step: int, steps: int, loss: Tensor, learning_rate: float) -> None:
        """Log a step and checkpoint now and then. A GPU is only waited for at every fiftieth step."""
        self._pending.append((step, loss, learning_rate))
        if step < steps and loss.device.type != "cpu" and len(self._pending) < 50:
            return
        losses = torch.stack([loss for _, loss, _ in self._pending]).tolist()
        rows = [
            {"stage": self._stage, "step": number, "loss": value, "learning_rate": rate}
            for (number, _, rate), value in zip(self._pending, losses, strict=True)
        ]
        self._pending.clear()
        for row, value in zip(rows, losses, strict=True):
            if not math.isfinite(value):
                raise VosoError(
                    f"the loss became {value} at step {row['step']}; lower the learning rate or check the loss"
                )
        if not self.runtime.is_main:
            return
        with self._log.open("a") as log:
            log.writelines(json.dumps(row) + "\n" for row in rows)
        if self._trackers:
            for row in rows:
                self._trackers.log({key: row[key] for key in ("loss", "learning_rate")}, step=row["step"])
        if step == steps or time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS:
            self._save(step)

    def _save(self, step: int) -> None:
        tensors = {f"model.{name}": value for name, value in self._model.state_dict().items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise VosoError(f"the weights became NaN by step {step}; lower the learning rate or check the loss")
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items() if value is not None}
        header = {"step": step, "identity": self._identity()}
        save_tensors(self.scratch / f"{self._stage}.safetensors", "checkpoint", CHECKPOINT_VERSION, tensors, header)
        self._saved_at = time.monotonic()

    def _identity(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self.recipe) | self.data))

    def _checkpoint(self, stage: str) -> tuple[dict[str, Tensor], int] | None:
        path = self.scratch / f"{stage}.safetensors"
        if not path.exists():
            return None
        tensors, header = load_tensors(path, "checkpoint", CHECKPOINT_VERSION)
        changed = [key for key, value in self._identity().items() if header["identity"].get(key) != value]
        if changed and not self.overwrite:
            raise VosoError(
                f"{self.folder} holds an unfinished run with different {', '.join(changed)}; "
                "repeat its command to resume it, or pass --overwrite to start again"
            )
        return None if changed else (tensors, header["step"])


@contextmanager
def open_run(
    folder: Path, recipe: Settings, runtime: Runtime, overwrite: bool = False, log_with: Sequence[str] = ()
) -> Iterator[Run]:
    """Hold the folder for one run. An earlier detector stays in place until the new one replaces it."""
    if folder.is_file():
        raise VosoError(f"{folder} is a file; name a folder for the run")
    if (folder / DETECTOR_FILE).exists() and not overwrite:
        raise VosoError(f"{folder} holds a finished run; choose another --out, or pass --overwrite")
    with ExitStack() as stack:
        run = Run(folder, recipe, runtime, overwrite, _trackers(log_with, folder, recipe, runtime))
        if runtime.is_main:
            _claim(run, stack)
        runtime.wait()
        yield run
        runtime.wait()
        if runtime.is_main:
            shutil.rmtree(run.scratch, ignore_errors=True)
            for tracker in run._trackers.trackers if run._trackers else ():
                tracker.finish()


def _claim(run: Run, stack: ExitStack) -> None:
    ours = run.scratch.exists() or (run.folder / DETECTOR_FILE).exists()
    if not ours and not run.overwrite and ((run.folder / "recipe.toml").exists() or run._log.exists()):
        raise VosoError(f"{run.folder} holds a recipe.toml or metrics.jsonl; choose another --out, or pass --overwrite")
    if not run.scratch.exists():
        run._log.unlink(missing_ok=True)
    run.scratch.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(run.scratch / "lock", timeout=0))
    except Timeout as error:
        raise VosoError(f"another run is writing to {run.folder}") from error


def _trackers(names: Sequence[str], folder: Path, recipe: Settings, runtime: Runtime) -> Any:
    if not names:
        return None
    from accelerate import Accelerator

    try:
        accelerator = Accelerator(cpu=runtime.device.type == "cpu", log_with=list(names), project_dir=str(folder))
    except ValueError as error:
        raise VosoError(f"--log-with: {error}") from error
    if len(accelerator.log_with) < len(set(names)):
        raise VosoError(f"--log-with {' '.join(names)}: a tracker's package is not installed")
    accelerator.init_trackers("clip-voso", {key: str(value) for key, value in asdict(recipe).items()})
    return accelerator
