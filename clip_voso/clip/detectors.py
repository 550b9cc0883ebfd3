"""Detectors made from class names: zero-shot, or under a learned context."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import open_clip
import torch
from torch import Tensor

from clip_voso.base.errors import VosoError
from clip_voso.clip.recipe import DEFAULT_TEMPLATE, PromptRecipe
from clip_voso.data.classes import ClassList
from clip_voso.data.tables import read_lines
from clip_voso.detect.blend import blended_head
from clip_voso.detect.detector import Detector
from clip_voso.features.clip.prompt import embed_classes
from clip_voso.features.clip.text import TextTower
from clip_voso.features.clip.vision import ClipEncoder
from clip_voso.features.clip.vocabulary import CLASS_TEMPLATE, embed_vocabulary, mine_negatives, mine_rivals

ENSEMBLES = {"openai": open_clip.OPENAI_IMAGENET_TEMPLATES, "simple": open_clip.SIMPLE_IMAGENET_TEMPLATES}


def load_templates(spec: str | Sequence[str]) -> list[str]:
    """An ensemble's name, a file of templates, one template, or several."""
    if not isinstance(spec, str):
        templates = list(spec)
    elif spec in ENSEMBLES:
        templates = [template("{}") for template in ENSEMBLES[spec]]
    else:
        templates = [spec] if "{" in spec else read_lines(Path(spec))
    templates = [template.replace("{c}", "{}") for template in templates]
    if not templates or not all("{}" in template for template in templates):
        raise VosoError(f"{spec}: every template needs a {{}} for the class name")
    return templates


def prompt_origin(recipe: PromptRecipe, **more: Any) -> dict[str, Any]:
    words = read_lines(Path(recipe.negative_words)) if recipe.negative_words else []
    return {"learner": "prompt", "recipe": asdict(recipe), "negative_words": words, **more}


def text_detector(
    encoder: ClipEncoder, classes: ClassList, origin: dict[str, Any], context: Tensor | None = None
) -> Detector:
    """A detector from text alone, with the score `mcm`."""
    if context is not None and context.ndim == 3 and len(context) != len(classes):
        raise VosoError(f"this context has one part for each of {len(context)} classes, not {len(classes)}")
    state = {
        "class_embeddings": embed_names(encoder.text, classes.names, origin, context),
        "scale": torch.tensor(encoder.backbone.scale),
    }
    if context is not None:
        state["context"] = context
    return Detector(encoder, blended_head(state), classes, "mcm", state, origin=origin)


def embed_names(tower: TextTower, names: Sequence[str], origin: dict[str, Any], context: Tensor | None) -> Tensor:
    if context is None:
        return tower.embed_templates(names, origin.get("templates", [DEFAULT_TEMPLATE]))
    if context.shape[-1] != tower.embedding.embedding_dim:
        raise VosoError(f"a context of width {context.shape[-1]} does not fit {tower.backbone.identity.spec}")
    return embed_classes(tower, names, context.to(tower.runtime.device), origin["recipe"]["name_position"])


def negative_state(tower: TextTower, classes: ClassList, origin: dict[str, Any]) -> dict[str, Tensor]:
    nice = tower.embed_templates(classes.names, [CLASS_TEMPLATE])
    vocabulary = embed_vocabulary(tower, origin.get("recipe", {}).get("negative_share", 1.0))
    own = tower.embed_templates(words, [CLASS_TEMPLATE]) if (words := origin.get("negative_words")) else None
    negatives, rivals = mine_negatives(vocabulary, nice, own), mine_rivals(vocabulary, nice)
    return {"nice_embeddings": nice, "negatives": negatives, "rivals": rivals}
