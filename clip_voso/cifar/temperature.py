"""Temperature scaling, which repairs a network's confidence."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature with the best likelihood on held-out images (Guo et al. 2017)."""
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(lambda log: F.cross_entropy(logits / np.exp(log), labels).item(), bounds=(-4, 4))
    return float(np.exp(best.x))
