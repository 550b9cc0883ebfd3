"""The step loop of every trainer: resume, step, log and checkpoint."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from clip_voso.base.console import progress, say
from clip_voso.base.errors import VosoError
from clip_voso.training.checkpoints import Checkpoint, Scaler
from clip_voso.training.runs import Run

SECONDS_BETWEEN_CHECKPOINTS = 10
STEPS_BETWEEN_GPU_WAITS = 50


def run_steps(
    run: Run,
    stage: str,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    total: int,
    steps_from: Callable[[int], Iterator[tuple[Tensor, float]]],
    scaler: Scaler = None,
) -> None:
    """`steps_from(done)` takes each remaining step, and yields its loss and learning rate."""
    done = 0
    if checkpoint := run.checkpoint(stage):
        checkpoint.restore(model, optimizer, scaler)
        done = checkpoint.step
        say(f"resuming from step {done}")
    run.begin(stage, done)

    pending: list[tuple[int, Tensor, float]] = []
    saved_at = time.monotonic()
    with progress(f"training ({stage})", total, done) as advance:
        for step, (loss, rate) in enumerate(steps_from(done), done + 1):
            pending.append((step, loss, rate))
            advance(1)
            if step < total and loss.device.type != "cpu" and len(pending) < STEPS_BETWEEN_GPU_WAITS:
                continue
            steps, losses, rates = zip(*pending, strict=True)
            pending.clear()
            rows = list(zip(steps, torch.stack(losses).tolist(), rates, strict=True))
            for number, value, _ in rows:
                if not math.isfinite(value):
                    raise VosoError(
                        f"the loss became {value} at step {number}; lower the learning rate or check the loss"
                    )
            if run.runtime.is_main:
                run.log(stage, rows)
                if step == total or time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS:
                    Checkpoint.of(step, run.identity, model, optimizer, scaler).write(run.checkpoint_path(stage))
                    saved_at = time.monotonic()


def cosine_rate(peak: float, done: float) -> float:
    return peak * (1 + math.cos(math.pi * done)) / 2
