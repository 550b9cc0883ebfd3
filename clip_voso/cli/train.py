"""Learn a prompt on a frozen open_clip model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from clip_voso.cli import options
from clip_voso.clip.recipe import PromptRecipe


def configure(parser: ArgumentParser) -> None:
    options.add_training(parser, PromptRecipe)
    parser.add_argument("--bank", type=Path, metavar="DIR", help="a feature bank to share (default: OUT/bank)")


def run(args: Namespace) -> None:
    recipe = PromptRecipe.resolve(args.recipe, **options.recipe_overrides(args, PromptRecipe))
    inputs = options.training_inputs(args)
    from clip_voso.clip.job import train_prompt

    train_prompt(recipe=recipe, bank=args.bank, **inputs)
