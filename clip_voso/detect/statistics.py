"""Class means and a shared covariance, merged exactly: the basis of streaming LDA and the Mahalanobis score."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.features.encoder import Head


@dataclass
class ClassStatistics:
    """Float64 on the CPU. Any order or batching of the same features gives the same values."""

    counts: Tensor  # [classes]
    means: Tensor  # [classes, dim]
    scatter: Tensor  # [dim, dim]: the sum of outer products of features minus their class mean

    @classmethod
    def empty(cls, classes: int, dim: int) -> Self:
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in ((classes,), (classes, dim), (dim, dim))))

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        statistics = cls.empty(classes, features.shape[1])
        statistics.update(features, labels)
        return statistics

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> Self:
        return cls(*(state[f"class_{name}"].cpu().clone() for name in ("counts", "means", "scatter")))

    def update(self, features: Tensor, labels: Tensor) -> None:
        features = features.cpu().double()
        present, inverse, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(present), features.shape[1]).index_add_(0, inverse, features) / counts[:, None]
        before, shift = self.counts[present], means - self.means[present]
        share = (counts / (before + counts))[:, None]
        deviations = torch.cat([features - means[inverse], shift * (before[:, None] * share).sqrt()])
        self.scatter.addmm_(deviations.T, deviations)
        self.means[present] += share * shift
        self.counts[present] += counts

    def grow(self, classes: int) -> None:
        added = classes - len(self.counts)
        self.counts, self.means = F.pad(self.counts, (0, added)), F.pad(self.means, (0, 0, 0, added))

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.counts.sum() - self.counts.count_nonzero())

    @property
    def centre(self) -> Tensor:
        return self.means[self.counts > 0].mean(dim=0)

    def shrinkage(self) -> float:
        """Oracle approximating shrinkage (Chen et al. 2010), in the form that scikit-learn uses."""
        dim, freedom = len(self.scatter), self.degrees_of_freedom
        squares, level = float(self.scatter.square().mean()), float(self.scatter.trace()) / dim
        denominator = (freedom + 1) * (squares - level**2 / dim)
        return min((squares + level**2) / denominator, 1.0) if denominator > 0 else 1.0

    def covariance(self) -> Tensor:
        dim = len(self.scatter)
        identity = torch.eye(dim, dtype=torch.float64)
        between = float((self.means[self.counts > 0] - self.centre).square().mean())
        within = self.scatter / max(self.degrees_of_freedom, 1)
        level = float(within.trace()) / dim
        if level <= 1e-9 * between or level == 0:  # One image a class: their spread is the only scale there is.
            return (between or 1.0) * identity
        return within.lerp(level * identity, self.shrinkage())

    def whitening(self) -> Tensor:
        """`W` such that Mahalanobis distances are plain ones between `features @ W`."""
        factor = torch.linalg.cholesky(self.covariance())
        return torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=factor.dtype), upper=False).T

    def head(self) -> Head:
        """The LDA classifier under equal priors. Centring changes no prediction, and keeps logits small."""
        whitening, offsets = self.whitening(), self.means - self.centre
        weight = offsets @ whitening @ whitening.T
        bias = -(weight * (self.centre + offsets / 2)).sum(dim=1)
        return Head(weight.float(), bias.where(self.counts > 0, -1e9).float())

    def to_state(self) -> dict[str, Tensor]:
        whitening, centre = self.whitening(), self.centre
        return {
            "class_counts": self.counts,
            "class_means": self.means,
            "class_scatter": self.scatter,
            "centre": centre.float(),
            "whitening": whitening.float(),
            "whitened_means": ((self.means[self.counts > 0] - centre) @ whitening).float(),
        }
