"""clip-voso train --loss energy_gap:loss --score energy_gap:score ..."""

import torch.nn.functional as F
from torch import Tensor

from clip_voso import Evidence, Step, needs


@needs("masked")
def loss(step: Step) -> Tensor:
    """Cross-entropy, and a masked view's energy must fall in step with its damage."""
    clean, masked = step.logits(step.clean), step.logits(step.masked)
    gap = clean.logsumexp(dim=1) - masked.logsumexp(dim=1)
    return F.cross_entropy(clean, step.labels) + F.relu(5 * (1 - step.damage.t1) - gap).mean()


def score(evidence: Evidence) -> Tensor:
    """The lead of the best class over the runner-up."""
    best = evidence.logits.topk(2).values
    return best[:, 0] - best[:, 1]
