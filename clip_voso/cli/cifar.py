from typing import Annotated, Any

from clip_voso.cifar.recipe import CifarRecipe
from clip_voso.cli.options import FASTEST, Speed, text
from clip_voso.cli.recipe_flags import Job, flags_for, given

Flags: Any = flags_for(CifarRecipe)


def run(
    job: Job,
    settings: Flags,
    speed: Speed = FASTEST,
    aux: Annotated[str | None, text("SOURCE", "real outliers, for the recipes oe and mixoe")] = None,
    cam_model: Annotated[str | None, text("D", "an earlier run that gives the CAMs, in place of stage one")] = None,
) -> None:
    """Train a ResNet from scratch on small images.

    With up to 31 classes, the masked view's Beta and weight and both temperatures are CIFAR-10's.
    """
    from clip_voso.api.training import train_resnet

    train_resnet(**job.arguments(), **given(settings), aux=aux, cam_model=cam_model, device=speed.launched())
