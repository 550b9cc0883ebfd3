"""The one training loop for networks trained from scratch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.base.runtime import Runtime
from clip_voso.cifar.augment import crop_and_flip
from clip_voso.cifar.losses import LOSSES, NetworkStep
from clip_voso.cifar.recipe import CifarRecipe
from clip_voso.data.images import Normalise
from clip_voso.features.networks import Classifier
from clip_voso.training.loop import cosine_rate, run_steps
from clip_voso.training.runs import Run


class DeviceData(NamedTuple):
    """Whole data sets as uint8 pixels on the device."""

    pixels: Tensor
    labels: Tensor
    classes: int
    normalise: Normalise
    outlier_pixels: Tensor | None = None


class NetworkTrainer:
    def __init__(
        self,
        data: DeviceData,
        recipe: CifarRecipe,
        runtime: Runtime,
        saliency: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.data, self.recipe, self.runtime, self.saliency = data, recipe, runtime, saliency
        self.batch_size = min(recipe.batch_size, len(data.labels))
        if self.batch_size < 2 * runtime.world_size:
            raise VosoError(f"a batch of {self.batch_size} is too small for {runtime.world_size} processes")
        torch.manual_seed(recipe.seed)
        self.model = Classifier(recipe.architecture, recipe.width, data.classes, recipe.dual_bn)
        self.model.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._forward = torch.compile(self.model) if runtime.compile else self.model
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            recipe.learning_rate,
            momentum=0.9,
            nesterov=True,
            weight_decay=recipe.weight_decay,
            fused=runtime.device.type == "cuda",  # It takes the loss scale without a host sync.
        )
        self.scaler = torch.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        torch.backends.cudnn.benchmark = True

    def fit(self, run: Run, stage: str) -> Classifier:
        per_epoch = len(self.data.labels) // self.batch_size
        steps = self.recipe.epochs * per_epoch

        def steps_from(start: int) -> Iterator[tuple[Tensor, float]]:
            for step in range(start, steps):
                epoch, batch = divmod(step, per_epoch)
                if batch == 0 or step == start:
                    shuffled = np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.data.labels))
                    order = self.runtime.upload(torch.from_numpy(shuffled))
                rows = order[batch * self.batch_size :][: self.batch_size][self.runtime.rank :: self.runtime.world_size]
                rng = np.random.default_rng([self.recipe.seed, step, self.runtime.rank, 1])
                rate = cosine_rate(self.recipe.learning_rate, step / steps)
                yield self.step(rows, rng, rate), rate

        run_steps(run, stage, self.model, self.optimizer, steps, steps_from)
        for buffer in self.model.buffers():  # Each process has seen its own batches.
            if buffer.is_floating_point():
                self.runtime.sum(buffer).div_(self.runtime.world_size)
        return self.model

    def step(self, rows: Tensor, rng: np.random.Generator, rate: float) -> Tensor:
        data = self.data
        images, outlier_images = self._augmented(data.pixels[rows], rng), None
        if data.outlier_pixels is not None:
            picks = self.runtime.upload(torch.from_numpy(rng.integers(len(data.outlier_pixels), size=len(rows))))
            outlier_images = self._augmented(data.outlier_pixels[picks], rng)
        saliency = self.saliency(images) if self.saliency else None
        inputs = NetworkStep(self.recipe, self._logits, images, data.labels[rows], rng, saliency, outlier_images)
        loss = LOSSES[self.recipe.loss](inputs) * (len(rows) / self.batch_size)

        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.runtime.world_size > 1:
            gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
            summed = self.runtime.sum(torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, total in zip(gradients, summed.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view(gradient.shape))
        self.optimizer.param_groups[0]["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.runtime.sum(loss.detach())

    def _augmented(self, pixels: Tensor, rng: np.random.Generator) -> Tensor:
        return self.data.normalise(crop_and_flip(pixels, rng)).contiguous(memory_format=torch.channels_last)

    def _logits(self, images: Tensor, auxiliary: bool = False) -> Tensor:
        with self.runtime.autocast():
            return self._forward(images.contiguous(memory_format=torch.channels_last), auxiliary).float()
