"""The whole prompt job: from a source to a calibrated detector in a run folder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from clip_voso.base.console import say, warn
from clip_voso.base.errors import VosoError
from clip_voso.base.plugins import find
from clip_voso.base.runtime import Runtime
from clip_voso.clip.bank import open_bank
from clip_voso.clip.batches import Plan, bank_batches, fresh_batches
from clip_voso.clip.losses import LOSSES, inputs_of
from clip_voso.clip.recipe import PromptRecipe
from clip_voso.clip.trainer import ClassEncoder, PromptTrainer, initial_context
from clip_voso.clip.views import VIEWS, Rows, ViewMaker
from clip_voso.data.classes import ClassList
from clip_voso.data.samples import Source
from clip_voso.data.tables import read_lines
from clip_voso.detect.class_text import ClassText
from clip_voso.detect.detector import Detector
from clip_voso.detect.heads.blend import BlendHead, TextHead
from clip_voso.detect.knowledge import Knowledge, Requirement
from clip_voso.detect.memory import ROWS_PER_UPDATE, Examples, Memory
from clip_voso.detect.scores.lookup import find_score
from clip_voso.features.clip.prompt import class_prompts
from clip_voso.features.clip.vision import open_clip_encoder
from clip_voso.training.runs import open_run, resumed_recipe
from clip_voso.training.stages import choose_images, finish, held_out_source, provenance_of

OFFERS: set[Requirement] = {"text", "words", "statistics", "examples", "patches"}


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
    recipe, bank = recipe if overwrite else resumed_recipe(out, recipe), bank or out / "bank"
    head = BlendHead() if recipe.image_head else TextHead()
    loss, score = find("loss", recipe.loss, LOSSES), find_score(recipe.score, head)
    inputs = inputs_of(loss, recipe)
    score.require(OFFERS | head.offers, "this recipe")
    wants_words = "unknown" in inputs or "words" in score.requires
    if recipe.negative_words and not wants_words and not score.reads_words:
        raise VosoError(f"neither this recipe's loss nor the score {score.name} reads --negative-words")
    text = ClassText(
        name_position=recipe.name_position,
        templates=(recipe.template,),
        own_words=tuple(read_lines(Path(recipe.negative_words))) if recipe.negative_words else (),
        vocabulary_share=recipe.negative_share,
    )

    with open_run(out, recipe, runtime, overwrite, log_with) as run:
        run.refuse_other_settings()
        selection = choose_images(run, recipe, train, val, classes)
        encoder = open_clip_encoder(recipe.backbone, runtime)
        if not encoder.has_patches and ("patches" in inputs or score.lacks((OFFERS | head.offers) - {"patches"})):
            raise VosoError(f"this recipe needs patch features, which {recipe.backbone} does not give")
        classes, images, tower = selection.classes, selection.train, encoder.text
        run.data["weights"] = encoder.identity.weights
        run.refuse_other_settings()

        context = initial_context(tower, recipe, len(classes))
        prompts = class_prompts(tower, classes.names, context, recipe.name_position)
        zero_shot = tower.embed_templates(classes.names, text.templates)
        words = text.with_words(tower, classes.names).words if wants_words else None

        maker, plan = ViewMaker(encoder, images, classes, zero_shot, recipe), Plan(len(images), recipe)
        views = {"clean", *inputs}.intersection(VIEWS)
        if recipe.views == "bank":
            batches = partial(bank_batches, open_bank(bank, maker, plan.all_rows(), views), maker, plan)
        else:
            batches = partial(fresh_batches, views, maker, plan)
        say(f"{plan.steps} steps of {plan.batch_size} images, in {runtime.precision} on {runtime.device.type}")
        negatives = words.negatives if words and "unknown" in inputs else None
        trainer = PromptTrainer(ClassEncoder(tower, prompts), context, zero_shot, negatives, loss, recipe)
        text = replace(text, context=trainer.fit(batches, plan, run)).for_names(tower, classes.names)

        centred = ViewMaker(encoder, images, classes, zero_shot, replace(recipe, centre_first=True))
        memory = Memory.of(_scoring_examples(bank, centred), len(classes))
        knowledge = Knowledge((encoder,), classes, replace(text, words=words), memory)
        provenance = provenance_of("prompt", recipe, train, selection)
        detector = Detector.assemble(knowledge, head.fit(knowledge), score, provenance)
        if text.own_words and not detector.score.reads_words:
            warn(f"the score {score.name} reads no negative words here, so they have only shaped the prompt")
        return finish(run, detector, held_out_source(selection, val), recipe.accept, cache=bank)


def _scoring_examples(bank: Path, maker: ViewMaker) -> Iterator[Examples]:
    """The training images' features under the scoring crop."""
    table, everyone = maker.table, np.arange(len(maker.table))
    clean = open_bank(bank, maker, Rows(everyone, np.zeros_like(everyone)), ["clean"])["clean"]
    for block in np.split(everyone, range(ROWS_PER_UPDATE, len(everyone), ROWS_PER_UPDATE)):
        labels, digests = torch.from_numpy(table.labels[block]), torch.from_numpy(table.digests[block])
        yield Examples(features=(clean[block],), labels=labels, digests=digests)
