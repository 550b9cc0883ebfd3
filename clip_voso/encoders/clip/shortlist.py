"""Finds the default detector's negative labels and hard negatives while embedding only a few thousand words.

It searches the vocabulary as an inverted-file index does. Every 28th noun is a pivot, and a packaged coarse index
names the pivot that each other noun is most like. The pivots are embedded first, and then only the nouns whose pivots
lie near a class. The index decides only where to look: every embedding that is used comes from the backbone at hand.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clip_voso.encoders.clip import vocabulary
from clip_voso.encoders.clip.negative_labels import WordPool, mine_negatives
from clip_voso.encoders.clip.text import TextTower
from clip_voso.encoders.clip.vocabulary import CLASS_TEMPLATE, FEWEST_WORDS, embed_words, evenly

NOUNS_PER_PIVOT = 28
PHRASES = 2048
NEGATIVE_SHARE = 0.2
# A long class list takes long anyway and leans most on negative labels, so it searches more words.
LONG_LIST = 100
DENSITY_FOR_LONG_LISTS = 4
FEWEST_HARD_NEGATIVES = 1024
HARD_NEGATIVES_PER_CLASS = 32
MOST_HARD_NEGATIVES = 4096
NOUNS_FOR_IMAGES = 3072
MANY_KINDS = 100  # Classes of so many kinds of thing leave few near misses to reject.


def all_nouns() -> list[str]:
    """Return the nouns that the coarse index covers, in its order."""
    return vocabulary.packaged_words("nouns") + vocabulary.packaged_words("animals-and-food")


def mine_negative_labels(tower: TextTower, classes: Tensor, own: Sequence[str] = (), share: float = 1.0) -> Tensor:
    """Return negative labels [groups, words, dim], mined from the pivots and a sample of CSP's phrases.

    Args:
        tower: The text tower.
        classes: The embeddings [classes, dim] of the class names under `CLASS_TEMPLATE`.
        own: The user's negative labels, which are always included.
        share: The share of the usual number of words to search.
    """
    density = 1 if len(classes) < LONG_LIST else DENSITY_FOR_LONG_LISTS
    rows, pivots = _pivots(tower, share, density)
    nouns = all_nouns()
    left_out = {*vocabulary.packaged_words("animals-and-food"), *vocabulary.packaged_words("people-and-amounts")}
    pertainyms = set(vocabulary.packaged_words("pertainyms"))
    adjectives = [word for word in vocabulary.packaged_words("adjectives") if word not in pertainyms]
    phrases = [vocabulary.phrase(adjectives[row]) for row in evenly(len(adjectives), share * density * PHRASES)]
    lists = pivots[[nouns[row] not in left_out for row in rows]], embed_words(tower, phrases, "phrases")
    return mine_negatives(tower, WordPool(lists, NEGATIVE_SHARE), classes, own)


def mine_hard_negatives(tower: TextTower, classes: Tensor, own: Sequence[str] = (), share: float = 1.0) -> Tensor:
    """Return hard negatives [words, dim]: the nouns near some class, which are what a near miss would be called.

    Args:
        tower: The text tower.
        classes: The embeddings [classes, dim] of the class names under `CLASS_TEMPLATE`.
        own: The user's negative labels, which are always included.
        share: The share of the usual number of words to search and to return.
    """
    nouns = all_nouns()
    rows, closeness = _closeness_to_pivots(tower, classes, share)
    count = share * min(FEWEST_HARD_NEGATIVES + HARD_NEGATIVES_PER_CLASS * len(classes), MOST_HARD_NEGATIVES)
    words = [nouns[row] for row in _nouns_of_nearest_pivots(rows, closeness, count)]
    return embed_words(tower, [*words, *own], "hard negatives")


def mine_all_negatives(
    tower: TextTower, names: Sequence[str], own: Sequence[str] = (), share: float = 1.0, *, for_scoring: bool = False
) -> Tensor:
    """Return the hard negatives and the negative labels together, as embeddings [words, dim].

    Args:
        tower: The text tower.
        names: The class names.
        own: The user's negative labels, which are always included.
        share: The share of the usual number of words to search.
        for_scoring: Whether to leave out the hard negatives of classes of many kinds, such as ImageNet's.
            Those words suit known images and far OOD images alike, so they raise FPR95. Training still gains from them.
    """
    classes = embed_words(tower, names, "class names")
    far = mine_negative_labels(tower, classes, share=share).flatten(0, 1)
    if for_scoring and _has_many_kinds(tower, classes, share):
        return torch.cat([embed_words(tower, own, "your words"), far]) if own else far
    return torch.cat([mine_hard_negatives(tower, classes, own, share), far])


def nouns_for(tower: TextTower, images: Tensor, share: float = 1.0) -> tuple[list[str], Tensor]:
    """Return nouns that may describe some images to a person, and the nouns' embeddings.

    Words for people, which include slurs, are left out.

    Args:
        tower: The text tower.
        images: Image embeddings [images, dim].
        share: The share of the usual number of words to search.
    """
    nouns = all_nouns()
    rows, embeddings = _pivots(tower, share)
    closeness = embeddings @ images.to(embeddings.device).T
    near = np.setdiff1d(_nouns_of_nearest_pivots(rows, closeness, share * NOUNS_FOR_IMAGES), rows)
    if len(near):  # Each batch of images has other nouns, so they are not worth caching.
        prompts = tower.tokenize([CLASS_TEMPLATE.replace("{}", nouns[row]) for row in near])
        embeddings = torch.cat([embeddings, tower.embed(prompts, exact=False)])
    words = [nouns[row] for row in (*rows, *near)]
    people = set(vocabulary.packaged_words("people-and-amounts"))
    return [word for word in words if word not in people], embeddings[[word not in people for word in words]]


def kinds_of_thing(tower: TextTower, class_means: Tensor, share: float = 1.0) -> int:
    """Count the different pivots that suit the classes best: a few for breeds of dog, and hundreds for ImageNet.

    Args:
        tower: The text tower.
        class_means: The mean image embedding [classes, dim] of each class.
        share: The share of the pivots to search.
    """
    _, pivots = _pivots(tower, share)
    return len((class_means.to(pivots) @ pivots.T).argmax(dim=1).unique())


def _pivots(tower: TextTower, share: float, density: int = 1) -> tuple[np.ndarray, Tensor]:
    """Return the pivots' rows in `all_nouns`, and their embeddings."""
    nouns = all_nouns()
    rows = np.arange(0, len(nouns), NOUNS_PER_PIVOT // density)
    rows = rows[evenly(len(rows), share * len(rows))]
    return rows, embed_words(tower, [nouns[row] for row in rows], "nouns")


def _closeness_to_pivots(tower: TextTower, classes: Tensor, share: float) -> tuple[np.ndarray, Tensor]:
    """Return the pivots' rows in `all_nouns`, and their cosines [pivots, classes], as seen from the pivots' mean."""
    rows, pivots = _pivots(tower, share)
    centre = pivots.mean(dim=0)
    return rows, F.normalize(pivots - centre, dim=1) @ F.normalize(classes - centre, dim=1).T


def _has_many_kinds(tower: TextTower, classes: Tensor, share: float) -> bool:
    """Return whether the classes have at least `MANY_KINDS` different nearest pivots."""
    _, closeness = _closeness_to_pivots(tower, classes, share)
    return len(closeness.argmax(dim=0).unique()) >= MANY_KINDS


def _nouns_of_nearest_pivots(rows: np.ndarray, closeness: Tensor, count: float) -> np.ndarray:
    """Return the rows of about `count` nouns, from the `closeness` [pivots, queries] of the pivots at `rows`.

    Every query gets the nouns of its nearest pivot before any gets those of its second nearest.
    """
    pivot_of_noun = np.array(vocabulary.packaged_words("coarse-index"), dtype=np.int64) * NOUNS_PER_PIVOT
    ranks = np.full(len(all_nouns()), len(rows))
    ranks[rows] = closeness.argsort(dim=0, descending=True, stable=True).argsort(dim=0).amin(dim=1).cpu().numpy()
    return np.sort(ranks[pivot_of_noun].argsort(kind="stable")[: max(FEWEST_WORDS, round(count))])
