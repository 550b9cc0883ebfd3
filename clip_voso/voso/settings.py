"""VOSo's hyper-parameters. The defaults are the paper's for CIFAR-100."""

from dataclasses import dataclass

from clip_voso.base.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class VosoSettings(Settings):
    masked_beta: tuple[float, float] = setting((30.0, 18.0), "Beta of the masked view's t1", positive=True)
    mixed_beta: tuple[float, float] = setting((0.5, 0.5), "Beta of the mixed view's t2", positive=True)
    blend_beta: tuple[float, float] = setting((10.0, 10.0), "Beta of the blend lam", positive=True)
    masked_weight: float = setting(0.6, "g1, the weight of the masked view; 0 leaves the view out")
    mixed_weight: float = setting(1.0, "g2, the weight of the mixed view; 0 leaves the view out")
    masked_temperature: float = setting(100.0, "T of the masked view, on a 0-255 scale", positive=True)
    mixed_temperature: float = setting(100.0, "T of the mixed view, on a 0-255 scale", positive=True)
    fill: str = setting("zero", "what replaces the masked region", choices=("zero", "noise"))
    hard_labels: bool = setting(False, "label every outlier as wholly unknown, whatever its damage")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(VosoSettings):
    """What the recipes of every learner have in common."""

    seed: int = setting(0, "decides the shots, the views and the initial weights")
    shots: int = setting(0, "training images per class; 0 takes all")
    accept: float = setting(0.95, "share of ID images that the threshold accepts", positive=True, most=0.9999)
    calibration_images: int = setting(1000, "most images held out for the threshold; 0 holds out none")
