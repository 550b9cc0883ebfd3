"""Everything that decides what a from-scratch run learns, and the built-in recipes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from clip_voso.base.errors import VosoError
from clip_voso.base.settings import setting
from clip_voso.voso.settings import TrainingSettings

BASELINES = "cross-entropy", "label-smoothing", "mixup", "regmixup", "logitnorm", "oe", "mixoe"
FEW_CLASSES = 31  # Half way from CIFAR-10 to CIFAR-100, on a log scale.


@dataclass(frozen=True, kw_only=True)
class CifarRecipe(TrainingSettings):
    """The paper's settings for CIFAR-100."""

    built_in: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "voso": {},
        "voso-short": {
            "joint_batch": True,
            "draw_per_image": True,
            "masked_beta": (3, 6),
            "masked_weight": 0.5,
            "mixed_weight": 0,
            "dual_bn": False,
        },
        **{name: {"loss": name, "dual_bn": False} for name in BASELINES},
        "mixup": {"loss": "mixup", "dual_bn": False, "blend_beta": (1, 1)},
        "mixoe": {"loss": "mixoe", "dual_bn": False, "blend_beta": (1, 1), "outlier_weight": 1},
    }

    architecture: str = setting("resnet18", "the network", choices=("resnet18", "resnet34", "wrn-28", "wrn-40"))
    width: int = setting(64, "channels of the first stage; 32 with wrn-40 is WRN-40-2", positive=True)
    image_size: int = setting(32, "side that images are resized to", positive=True, most=256)

    loss: str = setting("voso", "the training method", choices=("voso", *BASELINES))
    dual_bn: bool = setting(True, "pass mixed views through auxiliary batch norms")
    masked_through_auxiliary: bool = setting(False, "pass masked views through them too")
    joint_batch: bool = setting(False, "normalise clean and masked views as one batch, not two")
    outliers: str = setting("saliency", "how the masked view is made", choices=("saliency", "gaussian", "elastic"))
    draw_per_image: bool = setting(False, "draw t1, t2 and lam for each image, not once per batch")
    smoothing: float = setting(0.1, "label smoothing's share", most=1)
    logitnorm_temperature: float = setting(0.04, "LogitNorm's temperature", positive=True)
    outlier_weight: float = setting(0.5, "weight of the auxiliary term of oe and mixoe")

    epochs: int = setting(300, "passes over the training images", positive=True)
    cam_epochs: int = setting(0, "epochs of the model that gives the CAMs; 0 takes the same")
    batch_size: int = setting(128, "images per step, over all processes", positive=True)
    learning_rate: float = setting(0.1, "first learning rate of SGD with Nesterov momentum", positive=True)
    weight_decay: float = setting(5e-4, "L2 penalty")
    score: str = setting("msp", "the detector's score: a built-in name or module:function")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.joint_batch and self.masked_through_auxiliary:
            raise VosoError("masked views cannot both join the clean batch and pass through the auxiliary norms")

    @property
    def needs_cams(self) -> bool:
        masks = self.masked_weight > 0 and self.outliers == "saliency"
        return self.loss == "voso" and (masks or self.mixed_weight > 0)

    @property
    def needs_outlier_set(self) -> bool:
        return self.loss in ("oe", "mixoe")


@dataclass(frozen=True, kw_only=True)
class FewClassRecipe(CifarRecipe):
    """The paper's settings for CIFAR-10."""

    masked_beta: tuple[float, float] = setting((50.0, 20.0), "Beta of the masked view's t1", positive=True)
    masked_weight: float = setting(0.2, "g1, the weight of the masked view; 0 leaves the view out")
    masked_temperature: float = setting(10.0, "T of the masked view, on a 0-255 scale", positive=True)
    mixed_temperature: float = setting(10.0, "T of the mixed view, on a 0-255 scale", positive=True)


def recipe_type(classes: int) -> type[CifarRecipe]:
    return FewClassRecipe if classes <= FEW_CLASSES else CifarRecipe
