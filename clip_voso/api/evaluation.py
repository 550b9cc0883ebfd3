"""Detectors against an ID set and several OOD sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from clip_voso.api.detector import Detector
from clip_voso.base.console import warn
from clip_voso.base.plugins import find
from clip_voso.data.samples import Source
from clip_voso.detect.scores import SCORES
from clip_voso.evaluation.comparison import Comparison, compare
from clip_voso.evaluation.passes import Entrant, run_set

USUAL_SCORES = "msp", "mcm", "max-logit", "energy"


def evaluate(
    detectors: Mapping[str, Detector],
    id_source: Source,
    ood_sources: Mapping[str, Source],
    scores: Sequence[str] = (),
    *,
    resamples: int = 1000,
    cache: Path | None = None,
) -> Comparison:
    """With no `scores`, each detector is measured under its own and the usual ones."""
    for detector in detectors.values():
        detector.classes.check(id_source, unlabelled_ok=True)
    entrants = [_entrant(name, detector, scores) for name, detector in detectors.items()]
    for score in scores:
        unable = [entrant for entrant in entrants if score not in entrant.scores]
        if len(unable) == len(entrants):
            entrants[0].detector.require(score, find("score", score, SCORES))
        if unable:
            warn(f"{', '.join(entrant.name for entrant in unable)} cannot give the score {score}")
    id_results = run_set(entrants, id_source, True, cache)
    ood_results = {name: run_set(entrants, source, False, cache) for name, source in ood_sources.items()}
    return compare(entrants, id_results, ood_results, resamples)


def _entrant(name: str, detector: Detector, asked: Sequence[str]) -> Entrant:
    own = {} if asked else {detector.score: detector.score_function}
    scores = own | {score: find("score", score, SCORES) for score in asked or USUAL_SCORES}
    for score in scores.values():
        detector = detector.prepared_for(score)
    usable = {key: score for key, score in scores.items() if not detector.lacks(score)}
    if not usable:
        detector.require(*next(iter(scores.items())))
    return Entrant(name, detector, usable)
