"""The one detector type: what it knows, a head, a score, and a calibration that is valid for them."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from clip_voso.base.console import say, warn
from clip_voso.base.defaults import DEFAULT_BACKBONE, DEFAULT_SECOND_ENCODER, DEFAULT_TEMPLATE, NamePosition
from clip_voso.base.errors import VosoError, expect
from clip_voso.base.errors import unknown as unknown_name
from clip_voso.base.hashing import fingerprint
from clip_voso.base.runtime import Runtime, Where
from clip_voso.base.settings import validated
from clip_voso.data.classes import ClassList, load_classes
from clip_voso.data.corrections import open_labelled
from clip_voso.data.given import Images, SourceLike, as_source, several, to_image, without_junk
from clip_voso.data.images import Preprocess
from clip_voso.data.samples import Source, digest
from clip_voso.data.stream import Item, batched
from clip_voso.detect.calibration import Calibration, HeldOut, probe_pixels
from clip_voso.detect.class_text import ClassText
from clip_voso.detect.file import Contents, read_detector, write_detector
from clip_voso.detect.heads.blend import TextHead
from clip_voso.detect.heads.head import Head
from clip_voso.detect.heads.linear import LinearHead
from clip_voso.detect.heads.witnesses import WitnessHead
from clip_voso.detect.held_out import HeldOutFilter
from clip_voso.detect.knowledge import Knowledge, Requirement
from clip_voso.detect.learning import absorb, absorb_rejects, remember
from clip_voso.detect.prediction import NO_VERDICT, Outputs, Prediction
from clip_voso.detect.provenance import Provenance
from clip_voso.detect.scores.lookup import FunctionScore, ScoreLike, find_score
from clip_voso.detect.scores.score import Evidence, Score
from clip_voso.detect.session import KnownImages, Session
from clip_voso.detect.tally import Tally
from clip_voso.detect.threshold import Threshold, images_needed
from clip_voso.detect.witnesses.verdict import CrossFit
from clip_voso.features.classifier import ClassifierEncoder
from clip_voso.features.encoder import Encoder, Features, FeatureSpec, extract
from clip_voso.features.opening import open_backbone, with_second_encoder
from clip_voso.features.stream import feature_batches

Classes = str | Path | Sequence[str] | Mapping[Any, str] | ClassList


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """Gives each image a class, an OOD score (higher is in-distribution) and, once calibrated, a verdict.

    It is safe to call from several threads. `device` and `precision` default to the best that the machine has.
    """

    knowledge: Knowledge
    head: Head
    score: Score
    provenance: Provenance
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        for name in ("head", "score"):
            object.__setattr__(self, name, getattr(self, name).to(self.runtime.device))
        if self.calibration and self.calibration.valid_for != self.fingerprint:
            raise ValueError("this calibration is for other encoders, another head or another score")

    # Making one

    @classmethod
    def assemble(cls, knowledge: Knowledge, head: Head, score: ScoreLike, provenance: Provenance) -> Self:
        """From a fitted head. The score is fitted here."""
        score = find_score(score, head)
        score.require(knowledge.offers | head.offers)
        knowledge = knowledge.with_words() if "words" in score.requires else knowledge
        return cls(knowledge, head, score.fit(knowledge, head), provenance)

    @classmethod
    def from_text(cls, knowledge: Knowledge, score: ScoreLike, provenance: Provenance) -> Self:
        """From the context or templates of `knowledge`, applied to its class names."""
        text = knowledge.text.for_names(knowledge.tower, knowledge.classes.names)
        knowledge = Knowledge(knowledge.encoders[:1], knowledge.classes, text)
        return cls.assemble(knowledge, TextHead().fit(knowledge), score, provenance)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        score: ScoreLike | None = None,
        backbone: str | None = None,
        second_encoder: str | None = None,
        model: "Detector | None" = None,
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """Open a run folder or a detector file. One saved from `wrap` needs that wrapped `model` again."""
        expect("path", path, str | os.PathLike, "a run folder or a detector file")
        expect("model", model, Detector | None, "what Detector.wrap returned")
        runtime = Runtime.of(device, precision)
        stored = read_detector(Path(path), runtime, (backbone, second_encoder), model.encoder if model else None)
        if stored.head is None:
            return cls.from_text(stored.knowledge, score or stored.score, stored.provenance)
        detector = cls(stored.knowledge, stored.head, stored.score, stored.provenance)._under(stored.calibration)
        if detector.calibration and not isinstance(detector.score, FunctionScore):
            detector = detector._checked_for_precision()
        return detector.with_score(score) if score else detector

    @classmethod
    def zero_shot(
        cls,
        names: Classes,
        *,
        backbone: str = DEFAULT_BACKBONE,
        templates: str | Sequence[str] = DEFAULT_TEMPLATE,
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """A detector from class names alone: a list, a class file or "imagenet"."""
        from clip_voso.features.clip.templates import load_templates

        classes, text = load_classes(names), ClassText(templates=load_templates(templates))
        knowledge = Knowledge((open_backbone(backbone, Runtime.of(device, precision)),), classes, text)
        return cls.from_text(knowledge, "mcm", Provenance(learner="zero-shot"))

    @classmethod
    def from_coop(
        cls,
        path: str | Path,
        names: Classes,
        *,
        backbone: str = DEFAULT_BACKBONE,
        name_position: NamePosition = "end",
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """A CoOp or LoCoOp checkpoint. It records no backbone, classes or name position, so you must."""
        from clip_voso.data.coop_file import read_coop_context

        expect("path", path, str | os.PathLike, "a checkpoint file")
        name_position = validated("`name_position`", name_position, NamePosition)
        classes, text = (
            load_classes(names),
            ClassText(context=read_coop_context(Path(path)), name_position=name_position),
        )
        knowledge = Knowledge((open_backbone(backbone, Runtime.of(device, precision)),), classes, text)
        return cls.from_text(knowledge, "mcm", Provenance(learner="prompt"))

    @classmethod
    def streaming(
        cls,
        backbone: str = DEFAULT_BACKBONE,
        *,
        second_encoder: str | None = DEFAULT_SECOND_ENCODER,
        device: Where = None,
        precision: str = "auto",
    ) -> Self:
        """A detector with no classes yet, which goes by images alone. Give it some with `partial_fit`."""
        encoders = with_second_encoder(open_backbone(backbone, Runtime.of(device, precision)), second_encoder)
        knowledge, head = Knowledge(encoders, ClassList((), (), ())), WitnessHead()
        return cls(knowledge, head, find_score("voso", head), Provenance(learner="streaming"))

    @classmethod
    def wrap(
        cls,
        model: nn.Module,
        names: Classes,
        *,
        size: int,
        mean: Sequence[float],
        std: Sequence[float],
        feature_map: nn.Module | None = None,
        device: Where = None,
    ) -> Self:
        """Your own classifier, which ends in an nn.Linear. `feature_map` is the layer before its average pool."""
        expect("model", model, nn.Module, "a torch module")
        preprocess = Preprocess(
            (validated("`size`", size, PositiveInt),) * 2,
            validated("`mean`", mean, tuple[float, float, float]),
            validated("`std`", std, tuple[PositiveFloat, PositiveFloat, PositiveFloat]),
            "bilinear",
        )
        classes = load_classes(names)
        encoder = ClassifierEncoder(model, preprocess, Runtime.of(device, "fp32"), feature_map)
        weight, bias = encoder.last.weight.detach().clone(), encoder.last.bias
        if len(weight) != len(classes):
            raise VosoError(f"`model` has {len(weight)} outputs, but there are {len(classes)} `names`")
        head = LinearHead(weight=weight, bias=weight.new_zeros(len(weight)) if bias is None else bias.detach().clone())
        return cls.assemble(Knowledge((encoder,), classes), head, "msp", Provenance(learner="classifier"))

    def save(self, path: str | Path) -> None:
        """Write one safetensors file, atomically."""
        expect("path", path, str | os.PathLike, "a file's path")
        write_detector(Path(path), Contents(self.knowledge, self.head, self.score, self.provenance, self.calibration))

    # What it is

    def __repr__(self) -> str:
        return f"Detector({len(self.classes)} classes, score {self.score.name}, {self.threshold or 'no threshold'})"

    @property
    def classes(self) -> ClassList:
        return self.knowledge.classes

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return self.knowledge.encoders

    @property
    def encoder(self) -> Encoder:
        return self.encoders[0]

    @property
    def runtime(self) -> Runtime:
        return self.encoder.runtime

    @property
    def threshold(self) -> Threshold | None:
        return self.calibration.threshold if self.calibration else None

    @property
    def accept(self) -> float:
        """The acceptance rate for its next threshold. One that was measured may be all or nothing."""
        if not self.threshold:
            return 0.95
        margin = 1 / (self.threshold.images + 2) if self.threshold.reject else 0
        return min(max(self.threshold.accept, margin), 1 - margin)

    @property
    def offers(self) -> set[Requirement]:
        return self.knowledge.offers | self.head.offers

    @property
    def needs(self) -> set[FeatureSpec]:
        return {*self.head.inputs(self.encoders), *self.score.needs}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for detectors that give equal scores."""
        return fingerprint(
            [encoder.fingerprint for encoder in self.encoders], self.head.fingerprint, self.score.fingerprint
        )

    @property
    def trained_on(self) -> set[int]:
        """Digests of the images that any of its parts was fitted to."""
        memory = self.knowledge.memory
        return {*self.provenance.trained_on.tolist(), *(memory.digests.tolist() if memory else ())}

    # Judging

    def predict(self, images: Images, *, adapt: bool = False) -> list[Prediction]:
        """A prediction for each path, file's bytes, open file, PIL image or uint8 [height, width, 3] array.

        With `adapt` they are judged together, and each one's score depends on the others.
        """
        frozen, preprocess = copy.copy(self), self.encoder.preprocess  # Another thread may call `partial_fit`.
        tally = frozen.tally(adapt)
        for batch in batched(several(images), self.runtime.batch_size(preprocess.size)):
            pixels = torch.stack([preprocess.pixels(to_image(image)) for image in batch])
            with torch.no_grad():
                features = extract(self.encoders, self.runtime.upload(pixels), frozen.needs)
            tally.add(
                frozen.judge(features), features, [digest(row.numpy().tobytes()) if adapt else 0 for row in pixels]
            )
        return frozen.predictions(frozen.judge_together(*tally.joined()) if adapt and tally else tally.outputs())

    def judge_source(
        self, source: Source, title: str = "scoring", cache: Path | None = None, adapt: bool = False
    ) -> Iterator[tuple[Item, Prediction | None]]:
        """This process's share of a source, in order. An unreadable image gets None.

        With `adapt`, nothing comes until all is read, and the items' pixels are left empty.
        """
        tally, waiting = self.tally(adapt), []
        for items, encoded, features in feature_batches(self.encoders, source, self.needs, title, cache):
            if not adapt:
                yield from _paired(items, self.predictions(self.judge(features)) if encoded else [])
                continue
            waiting += [item._replace(pixels=None if item.pixels is None else torch.empty(0)) for item in items]
            if encoded:
                tally.add(self.judge(features), features, [item.digest for item in encoded])
        if adapt:
            shares = self.runtime.gather(tally)
            found = self.predictions(self.judge_together(*Tally.merged(shares).joined()))
            yield from _paired(waiting, found[sum(map(len, shares[: self.runtime.rank])) :])

    def judge_together(
        self, embeddings: Sequence[Tensor], outputs: Outputs, digests: np.ndarray | None = None
    ) -> Outputs:
        """`outputs` with each score moved by what the other images show. `embeddings` are what the head reads."""
        held_out, memory = self._held_out(), self.knowledge.memory
        with torch.no_grad():
            labels = self.head(*map(self.runtime.upload, held_out.features)).argmax(dim=-1).cpu()
        known = KnownImages.of(held_out, labels, memory.examples if memory else None)
        embeddings = [rows.cpu() for rows in embeddings]
        if digests is None:
            digests = np.array([digest(row.half().numpy().tobytes()) for row in embeddings[0]])
        assert self.threshold
        return outputs._replace(scores=Session(known, self.threshold.value).scores(embeddings, outputs.scores, digests))

    def tally(self, adapt: bool) -> Tally:
        """For collecting batches. To adapt it keeps their features too, and fails now if it could not."""
        return Tally(self.head.inputs(self.encoders) if adapt and self._held_out() else [])

    def _held_out(self) -> HeldOut:
        if not self.calibration or not self.calibration.held_out:
            raise VosoError("judging images together needs held-out known ones; `clip-voso calibrate` stores some")
        return self.calibration.held_out

    @torch.no_grad()
    def judge_pixels(self, pixels: Tensor) -> Outputs:
        return self.judge(extract(self.encoders, self.runtime.upload(pixels), self.needs))

    def evidence(self, features: Features) -> Evidence:
        if not len(self.classes):
            raise VosoError("this detector has no classes yet; give it some with partial_fit")
        return Evidence(features, self.head, self.knowledge, self.score)

    @torch.no_grad()
    def judge(self, features: Features) -> Outputs:
        evidence = self.evidence(features)
        confidence, classes = (evidence.logits / self.head.temperature).softmax(dim=-1).max(dim=-1)
        scores = self.score(evidence)
        if not isinstance(scores, Tensor) or scores.shape != classes.shape or not scores.isfinite().all():
            raise VosoError(f"the score {self.score.name} did not give a tensor with one finite number per image")
        return Outputs(classes.cpu().numpy(), confidence.cpu().numpy(), scores.cpu().double().numpy())

    def predictions(self, outputs: Outputs) -> list[Prediction]:
        numbers, names, threshold = self.classes.numbers, self.classes.names, self.threshold
        return [
            Prediction(
                numbers[row], names[row], score, score >= threshold.value if threshold else NO_VERDICT, confidence
            )
            for row, confidence, score in zip(*(column.tolist() for column in outputs), strict=True)
        ]

    def to_pytorch_ood(self) -> Any:
        """A pytorch-ood detector, with that library's sign. Its `transform` is the one for your data sets."""
        from clip_voso.detect.pytorch_ood import PytorchOodDetector

        frozen = copy.copy(self)
        return PytorchOodDetector(self.encoders, self.needs, lambda found: frozen.score(frozen.evidence(found)))

    # Changing it

    def with_score(self, score: ScoreLike) -> Self:
        """Under a built-in score, a `module:function` or a function. Another score drops the threshold."""
        wanted, own = find_score(score, self.head), self.score
        if isinstance(wanted, FunctionScore):
            if isinstance(own, FunctionScore) and own.name == wanted.name and own.function in (None, wanted.function):
                wanted.require(self.offers)
                return replace(self, score=wanted)._checked("as it is written now")
        elif wanted.kind == own.kind and isinstance(score, str):
            return copy.copy(self)
        return self._changed(self.knowledge, self.head, wanted, f"it was set for the score {own.name}")

    def with_classes(self, names: Classes) -> Self:
        """For another class list. If these are all its own classes, it keeps what it learned of them.

        Otherwise its context (or templates) is applied to the names, and all that came from images is left behind.
        """
        classes = load_classes(names, fewest_classes=1 if isinstance(self.head, WitnessHead) else 2)
        rows = self.classes.positions_of(classes)
        if rows is not None:
            knowledge = self.knowledge.for_classes(classes, rows)
            head = self.head.for_classes(knowledge, torch.tensor(rows))
            reworded = knowledge.class_text and classes.names != tuple(self.classes.names[row] for row in rows)
            if len(rows) == len(self.classes) and not reworded:
                return self.assemble(knowledge, head, self.score, self.provenance)._under(self.calibration)
            head = head.fit(knowledge) if reworded else head
            return self._changed(knowledge, head, self.score, "it was set for another class list")
        if not self.knowledge.class_text:
            raise VosoError("only prompt and zero-shot detectors can be applied to other class names")
        if self.knowledge.text.is_per_class:
            raise VosoError("a per-class context cannot be applied to other class names")
        classes.require_several("a list of other classes")
        score = self.text_score
        if self.knowledge.memory:
            warn(f"it has images of other classes, so only its prompt is used, with the score {score.name}")
        self._report_drop("it was set for another class list")
        return self.from_text(replace(self.knowledge, classes=classes), score, self.provenance)

    def without_classes(self, names: str | Iterable[str]) -> Self:
        """With these classes forgotten, so that their images count as unknown. The others keep their numbers."""
        gone = {
            self._position(name)
            for name in validated("`names`", [names] if isinstance(names, str) else names, list[str])
        }
        kept = self.classes.take([row for row in range(len(self.classes)) if row not in gone])
        return self.with_classes(
            kept.require_several("what would be left", 1 if isinstance(self.head, WitnessHead) else 2)
        )

    def renamed(self, names: Mapping[str, str]) -> Self:
        """From old names to new ones. A class can still be found by its folder's name."""
        wording = list(self.classes.names)
        changes = {self._position(old): new.strip() for old, new in validated("`names`", names, dict[str, str]).items()}
        for row, new in changes.items():
            if not new or list(changes.values()).count(new) > 1 or self.classes.find(new) not in (None, row):
                raise VosoError(f"{wording[row]!r} cannot be renamed {new!r}, which is empty or means another class")
            wording[row] = new
        return self.with_classes(replace(self.classes, names=tuple(wording)))

    def _position(self, name: str) -> int:
        if (row := self.classes.find(name)) is None:
            raise unknown_name("class", name, self.classes.names)
        return row

    @property
    def text_score(self) -> Score:
        """For its text alone: its own score if that will do, or else the one it was trained for."""
        if self.score.requires <= {"text", "words", "patches"}:
            return self.score
        return find_score("neglabel" if self.provenance.recipe.get("unknown_logit") else "mcm")

    def with_negative_words(self, words: str | Iterable[str]) -> Self:
        """Add your own negative labels, the names of things that must be rejected."""
        added = validated("`words`", [words] if isinstance(words, str) else words, tuple[str, ...])
        find_score("neglabel").require(self.offers)
        text = self.knowledge.text
        own = tuple(dict.fromkeys((*text.own_words, *filter(None, map(str.strip, added)))))
        knowledge = replace(self.knowledge, class_text=replace(text, own_words=own, words=None))
        head = self.head.fit(knowledge) if isinstance(self.head, WitnessHead) and own != text.own_words else self.head
        changed = self._changed(knowledge, head, self.score, "the negative labels changed")
        if not changed.score.reads_words:
            warn(f"the score {self.score.name} reads no negative words here; they count under the score neglabel")
        return changed

    def without_training(self, templates: str | Sequence[str] = DEFAULT_TEMPLATE) -> Self:
        """The zero-shot detector for the same backbone and classes."""
        from clip_voso.features.clip.templates import load_templates

        knowledge = replace(self.knowledge, class_text=ClassText(templates=load_templates(templates)))
        return self.from_text(knowledge, "mcm", Provenance(learner="zero-shot"))

    def fit(self, source: SourceLike, labels: Iterable[str] | None = None, *, cache: Path | None = None) -> Self:
        """With all that came from images fitted afresh on these. A learned context or network stays."""
        given = as_source(source, labels, split="train")
        if not len(self.classes):
            return copy.copy(self).partial_fit(given, cache=cache)
        knowledge = remember(self.knowledge, self.head.inputs(self.encoders), given, cache)
        return self._changed(knowledge, self.head.fit(knowledge), self.score, "the detector was fitted again")

    def partial_fit(
        self,
        images: SourceLike | None = None,
        labels: Iterable[str] | None = None,
        *,
        reject: SourceLike | None = None,
        names: Classes | None = None,
        cache: Path | None = None,
    ) -> Self:
        """Learn, in place, a labelled source, or images and their class names. New names become new classes.

        `reject` holds examples of what to reject, which get no class.
        """
        if reject is not None and not isinstance(self.head, WitnessHead):
            raise VosoError("only a detector from the default recipe, or from `learn` alone, takes examples to reject")
        if len(self.classes) and not self.knowledge.class_text and not self.knowledge.memory:
            raise VosoError("this detector has no statistics of its classes; call `fit` on their images first")
        specs, knowledge = self.head.inputs(self.encoders), None
        if images is None and reject is None:
            raise VosoError("give `images` to learn, or some to `reject`")
        source, rejects = None, None if reject is None else as_source(reject, argument="reject")
        if labels is None and isinstance(images, str | os.PathLike):
            source, rejects = without_junk(open_labelled(os.fspath(images), self.classes), rejects)
        elif images is not None:
            source, rejects = without_junk(as_source(images, labels, "images"), rejects)
            self.classes.refuse_bare_numbers(source.known_labels if source and labels is not None else ())
        if source:
            knowledge = absorb(self.knowledge, specs, source, None if names is None else load_classes(names), cache)
        if rejects and isinstance(self.head, WitnessHead):
            knowledge = absorb_rejects(knowledge or self.knowledge, specs, rejects, cache)
        elif rejects:
            warn(f"the junk of {rejects.name} is left out: only a detector from the default recipe can learn from it")
        if knowledge:
            head = self.head.update(knowledge)
            score = "mahalanobis" if type(self.head) is LinearHead else self.score
            learned = self._changed(knowledge, head, score, "the detector has learned new images")
            object.__setattr__(self, "__dict__", vars(learned))  # One step, so other threads see old or new.
        return self

    # Its threshold

    def calibrate(
        self,
        source: SourceLike,
        accept: float | None = None,
        cache: Path | None = None,
        *,
        unknown: SourceLike | None = None,
        reject: float | None = None,
    ) -> Self:
        """With a threshold that accepts the share `accept` (0.95) of ID images, set on held-out ones.

        Or with one that catches the share `reject` of `unknown` images. Given those, it says what it costs either way.
        """
        if reject is not None and (accept is not None or unknown is None):
            raise VosoError("`reject` (--reject) needs `unknown` images, and takes the place of `accept`")
        accept = 0.95 if accept is None else accept
        needed = (images_needed(accept), 1) if reject is None else (1, images_needed(reject, "reject"))
        sources = as_source(source, split="val"), None if unknown is None else as_source(unknown, argument="unknown")
        found = [
            self.held_out_images(given, cache, bool(side), needed[side]) for side, given in enumerate(sources) if given
        ]
        known, strangers = found[0].scores.numpy(), found[-1].scores.numpy()
        threshold = None if reject is None else Threshold.catching(strangers, reject, known)
        calibrated = self.calibrated_on(found[0], threshold or accept)
        assert calibrated.threshold
        say(calibrated.threshold.cost(strangers) if sources[1] else calibrated.cost_estimate())
        return calibrated

    def held_out_images(
        self, source: Source, cache: Path | None = None, unknown: bool = False, fewest: int = 0
    ) -> HeldOut:
        """The images, over all processes, that may set its threshold."""
        keep, tally = (
            HeldOutFilter(self.classes, source, self.trained_on, unknown),
            Tally(self.head.inputs(self.encoders)),
        )
        for _, items, features in feature_batches(self.encoders, source, self.needs, "calibrating", cache, keep):
            if items:
                tally.add(self.judge(features), features, [item.digest for item in items])
        keep.report(self.runtime)
        held_out = Tally.merged(self.runtime.gather(tally)).as_held_out()
        if len(held_out.scores) < fewest:
            kind = "unknown images" if unknown else "held-out images of the detector's classes"
            raise VosoError(
                f"{source.name}: this rate needs at least {fewest} {kind}, and there are {len(held_out.scores)}"
            )
        return held_out

    @property
    def cross_fit(self) -> CrossFit | None:
        """What its score gave the training images while they were left out, if it knows."""
        return self.head.cross_fit if isinstance(self.head, WitnessHead) and self.score.kind == "witnesses" else None

    def cross_calibrated(self, accept: float = 0.95) -> Self:
        """With a threshold from `cross_fit`, which needs no further images."""
        assert self.cross_fit
        return self.calibrated_on(self.cross_fit.held_out(self.knowledge.examples), self.cross_fit.threshold(accept))

    def calibrated_on(self, held_out: HeldOut, threshold: Threshold | float) -> Self:
        """With a threshold, or with that for an acceptance rate, for which there must be enough images."""
        found = threshold if isinstance(threshold, Threshold) else Threshold.fit(held_out.scores.numpy(), threshold)
        assert found
        say(str(found))
        calibration = Calibration(
            threshold=found,
            scores=held_out.scores,
            digests=held_out.digests,
            held_out=held_out.sample() if len(held_out.scores) else None,
            precision=self.runtime.precision,
            probe_scores=self._probe_scores(),
        )
        return self._under(calibration)

    def cost_estimate(self) -> str:
        """What its threshold lets in, going by the training images. Real unknowns may be nearer or farther."""
        stand_ins = self.cross_fit.unknown_scores if self.cross_fit else torch.empty(0)
        if not self.threshold or not stand_ins.isfinite().any():
            return "to see how many unknown images it lets in, give some as --unknown"
        cost = self.threshold.cost(stand_ins[stand_ins.isfinite()].numpy(), "training images whose class was hidden")
        return f"{cost}; give real unknown images as --unknown to measure it"

    def without_threshold(self) -> Self:
        return replace(self, calibration=None)

    def _under(self, calibration: Calibration | None) -> Self:
        """With a calibration that the caller knows to be valid for it."""
        return replace(self, calibration=calibration and replace(calibration, valid_for=self.fingerprint))

    def _changed(self, knowledge: Knowledge, head: Head, score: ScoreLike, reason: str) -> Self:
        """Every change goes through here. The threshold stays only if no image's score can have moved.

        Otherwise a detector that is cross-fitted sets a new one, at the same rate.
        """
        changed = self.assemble(knowledge, head, score, self.provenance)
        if changed.fingerprint == self.fingerprint and not isinstance(changed.score, FunctionScore):
            return changed._under(self.calibration)
        if changed.cross_fit:
            if self.calibration and not self.trained_on.issuperset(self.calibration.digests.tolist()):
                warn(f"the threshold now comes from the training images, because {reason}; see `clip-voso calibrate`")
            return changed.cross_calibrated(self.accept)
        self._report_drop(reason)
        return changed

    def _report_drop(self, reason: str) -> None:
        if self.calibration:
            warn(f"the threshold is dropped, because {reason}; `clip-voso calibrate` sets a new one")

    def _checked_for_precision(self) -> Self:
        assert self.calibration
        then, now = self.calibration.precision, self.runtime.precision
        if then is None and now != "fp32" and not self.runtime.automatic:
            warn(f"this file does not say which precision its threshold was set in; if not {now}, `calibrate` it again")
        if then in (None, now):
            return self
        checked = self._checked(f"in {now}, not {then}")
        if checked.calibration:
            warn(f"the threshold was set in {then}; it is kept, since {now} hardly moves the scores of test pictures")
        return checked

    def _checked(self, circumstance: str) -> Self:
        """Without the threshold, if the probes' scores have moved since it was set."""
        calibration = self.calibration
        if not calibration or not len(calibration.probe_scores) or calibration.holds_for(self._probe_scores()):
            return self
        self._report_drop(f"the score {self.score.name} gives other values {circumstance}")
        return self.without_threshold()

    def _probe_scores(self) -> Tensor:
        return torch.from_numpy(self.judge_pixels(probe_pixels(self.encoder.preprocess.size)).scores)


def _paired(items: list[Item], predictions: list[Prediction]) -> Iterator[tuple[Item, Prediction | None]]:
    remaining = iter(predictions)
    return ((item, None if item.pixels is None else next(remaining)) for item in items)
