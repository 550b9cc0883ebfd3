"""The whole prompt job: from a source to a calibrated detector in a run folder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clip_voso.base.console import say
from clip_voso.base.errors import VosoError
from clip_voso.base.plugins import find, needs_of
from clip_voso.base.runtime import Runtime
from clip_voso.clip.bank import open_bank
from clip_voso.clip.batches import Plan, bank_batches, fresh_batches
from clip_voso.clip.detectors import negative_state, prompt_origin, text_detector
from clip_voso.clip.losses import LOSSES, inputs_of
from clip_voso.clip.recipe import PromptRecipe
from clip_voso.clip.trainer import ClassEncoder, PromptTrainer
from clip_voso.clip.views import VIEWS, Rows, ViewMaker
from clip_voso.data.classes import ClassList
from clip_voso.data.samples import Source
from clip_voso.detect.blend import blended_head, choose_blend
from clip_voso.detect.detector import Detector
from clip_voso.detect.fitting import feature_state
from clip_voso.detect.scores import SCORES
from clip_voso.features.clip.prompt import class_prompts, initial_context
from clip_voso.features.clip.vision import open_encoder
from clip_voso.training.runs import open_run
from clip_voso.training.stages import choose_images, finish

FEATURE_BLOCK = 4096


def train_prompt(
    train: Source,
    out: Path,
    recipe: PromptRecipe,
    runtime: Runtime,
    *,
    val: Source | None = None,
    classes: ClassList | None = None,
    bank: Path | None = None,
    overwrite: bool = False,
    log_with: Sequence[str] = (),
) -> Detector:
    loss, score = find("loss", recipe.loss, LOSSES), find("score", recipe.score, SCORES)
    inputs, origin, bank = inputs_of(loss, recipe), prompt_origin(recipe), bank or out / "bank"
    if "activation_limit" in needs_of(score):
        raise VosoError(f"the score {recipe.score} is for `cifar train` models, not prompts")
    with open_run(out, recipe, runtime, overwrite, log_with) as run:
        run.refuse_other_settings()
        encoder = open_encoder(recipe.backbone, runtime)
        if "patches" in inputs | needs_of(score) and not encoder.has_patches:
            raise VosoError(f"this recipe needs patch features, which {recipe.backbone} does not give")
        selection = choose_images(run, recipe, train, val, classes)
        classes, images, tower = selection.classes, selection.train, encoder.text
        run.data["weights"] = encoder.backbone.identity.weights
        run.refuse_other_settings()

        context = initial_context(tower, recipe, len(classes))
        prompts = class_prompts(tower, classes.names, context, recipe.name_position)
        zero_shot = tower.embed_templates(classes.names, [recipe.template])
        wants_negatives = "unknown" in inputs or "negatives" in needs_of(score)
        state = negative_state(tower, classes, origin) if wants_negatives else {}

        maker, plan = ViewMaker(encoder, images, classes, zero_shot, recipe), Plan(len(images), recipe)
        views = {"clean", *inputs}.intersection(VIEWS)
        if recipe.views == "bank":
            batches = partial(bank_batches, open_bank(bank, maker, plan.all_rows(), views), maker, plan)
        else:
            batches = partial(fresh_batches, views, maker, plan)
        say(f"{plan.steps} steps of {plan.batch_size} images, in {runtime.precision} on {runtime.device.type}")
        negatives = state["negatives"] if "unknown" in inputs else None
        trainer = PromptTrainer(ClassEncoder(tower, prompts), context, zero_shot, negatives, loss, recipe)
        context = trainer.fit(batches, plan, run)

        detector = text_detector(encoder, classes, origin, context)
        centred = ViewMaker(encoder, images, classes, zero_shot, replace(recipe, centre_first=True))
        features = _scoring_features(bank, centred)
        state |= detector.state | feature_state(features(), len(classes))
        if recipe.image_head:
            state |= choose_blend(features(), state["scale"] * zero_shot)
            say(f"trust in the class names {state['name_trust']:.2f}, image weight {state['image_weights'][0]:.1f}")
        detector = replace(detector, head=blended_head(state), state=state).with_score(recipe.score)
        return finish(run, recipe, detector, selection, val, cache=bank / "held-out")


def _scoring_features(bank: Path, maker: ViewMaker) -> Callable[[], Iterator[tuple[Tensor, Tensor]]]:
    """Passes over the training images' features under the scoring transform, with their labels."""
    everyone = np.arange(len(maker.table))
    clean = open_bank(bank, maker, Rows(everyone, np.zeros_like(everyone)), ["clean"])["clean"]
    blocks = np.split(everyone, range(FEATURE_BLOCK, len(everyone), FEATURE_BLOCK))
    return lambda: ((clean[block], torch.from_numpy(maker.table.labels[block])) for block in blocks)
