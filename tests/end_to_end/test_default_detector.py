"""The default detector as users meet it, with its words, and the script that compares it with its baselines."""

import json
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, logsumexp
from support.helpers import COLOURS, CPU, ROOT, cli, make_images, rows_of

from clip_voso import Detector, VosoError
from clip_voso.data.classes.class_list import ClassList
from clip_voso.detector import calibrating
from clip_voso.detector.pipeline import Pipeline
from clip_voso.detector.state.class_text import ClassText
from clip_voso.detector.state.fit_state import FitState
from clip_voso.detector.state.provenance import Provenance
from clip_voso.encoders.clip import shortlist, vocabulary
from clip_voso.encoders.clip.vision import open_clip_encoder
from clip_voso.prompt.trainer import PromptTrainer


def share_accepted(detector, folder):
    return np.mean([prediction.is_id for prediction in detector.predict(sorted(folder.rglob("*.png")))])


@pytest.fixture
def names_help(monkeypatch):
    """A tiny random model's names say nothing, so they would not be used."""
    for module in "detector.ensemble.text_scorer", "prompt.held_out_prompts":
        monkeypatch.setattr(f"clip_voso.{module}.names_help", lambda *_: True)


def test_one_class_trains_and_gives_a_verdict(quick, data, tmp_path):
    shutil.copytree(data / "train/red_fox", tmp_path / "ours/red_fox")
    cli("train", *quick, "--train", tmp_path / "ours", "--out", tmp_path / "run")
    detector = Detector.load(tmp_path / "run")
    assert share_accepted(detector, data / "test/red_fox") > 0.8 and share_accepted(detector, data / "ood") == 0


@pytest.mark.parametrize("classes", [1, 3])
def test_one_image_a_class_gives_a_verdict_that_is_called_rough(classes, quick, tmp_path, capsys):
    images = make_images(tmp_path / "train", dict(list(COLOURS.items())[:classes]), 1, seed=0)
    cli("train", *quick, "--train", images, "--out", tmp_path / "run")
    assert "rough threshold" in capsys.readouterr().err
    cli("score", images, "--detector", tmp_path / "run", "--out", tmp_path / "scores.csv")
    assert share_accepted(Detector.load(tmp_path / "run"), images) == 1


def test_train_ends_with_how_hard_the_task_looks_and_the_next_command(quick, tmp_path, capsys):
    cli("train", *quick, "--second-encoder", "none", "--out", tmp_path)
    *lines, command = capsys.readouterr().err.splitlines()
    assert any(line.startswith("the task looks easy: 100.0% of 72 held-out images get their class") for line in lines)
    assert "no two classes are confused more than once" in lines
    assert command.startswith("next: clip-voso score") and str(tmp_path) in command
    assert len(Detector.load(tmp_path).encoders) == 1


def test_rejects_get_no_class_and_train_and_learn_agree_on_them(run, quick, data, tmp_path):
    lookalikes = {"orange_fox": (220, 75, 30)}
    shown, fresh = (make_images(tmp_path / str(seed), lookalikes, 12, seed) for seed in (3, 4))
    cli("train", *quick, "--reject", shown, "--out", tmp_path / "run")
    before = Detector.load(run)
    trained = Detector.load(tmp_path / "run")
    learned = Detector.load(run).partial_fit(reject=shown, forget=data / "junk")
    paths = sorted(fresh.rglob("*.png"))
    assert trained.classes == before.classes and len(trained.fit_state.memory.rejects) == 12
    assert [p.score for p in learned.predict(paths)] == pytest.approx(
        [p.score for p in trained.predict(paths)], 0.02, 0.1
    )
    assert share_accepted(trained, fresh) < share_accepted(before, fresh) / 2
    with pytest.raises(VosoError, match="needs images of at least a class"):
        Detector.streaming(quick[3]).partial_fit(reject=shown)


def test_removing_a_class_sets_a_new_threshold_at_the_old_rate(run, data):
    detector = Detector(calibrating.cross_calibrated(Detector.load(run).pipeline, 0.9)).with_classes(
        ["blue_jay", "green_frog"]
    )
    assert (detector.threshold.accept, detector.threshold.images) == (0.9, 48)
    assert share_accepted(detector, data / "test/red_fox") == 0 < share_accepted(detector, data / "test/blue_jay")


def test_suspects_are_listed_and_teach_the_prompt_nothing(quick, data, tmp_path, monkeypatch, capsys):
    shutil.copytree(data / "train", tmp_path / "train")
    (tmp_path / "train/red_fox/00.png").rename(tmp_path / "train/blue_jay/wrong.png")
    shutil.copy(tmp_path / "train/red_fox/01.png", tmp_path / "train/green_frog/copy.png")
    Image.new("RGB", (32, 32), "white").save(tmp_path / "train/red_fox/blank.png")
    cli("train", *quick, "--train", tmp_path / "train", "--out", tmp_path / "run")
    messages = capsys.readouterr().err
    assert "6 steps of 71 images" in messages and "left out 3 of 74 training images" in messages
    expected = {
        ("blue_jay/wrong.png", "blue jay", "red fox", "wrong label"),
        ("green_frog/copy.png", "green frog", "red fox", "copy in another class"),
        ("red_fox/blank.png", "red fox", "", "blank or stray"),
    }
    assert {tuple(row.values())[:4] for row in rows_of(tmp_path / "run/suspects.csv")} == expected

    cli("learn", data / "test", "--detector", tmp_path / "run", "--out", tmp_path / "learned.safetensors")
    assert "left out" in capsys.readouterr().err
    listed = {row["key"] for row in rows_of(tmp_path / "learned-suspects.csv")}
    assert listed >= {"blue_jay/wrong.png", "red_fox/blank.png"}


def test_a_clean_run_has_no_suspects_and_keeps_its_settings(run, quick, tmp_path):
    assert not (run / "suspects.csv").exists()
    cli("train", *quick, "--shrinkage", 0.9, "--out", tmp_path)
    assert Detector.load(tmp_path).without_classes("red fox").head.settings.shrinkage == 0.9


def test_another_encoder_takes_clips_place_if_names_fail(quick, second_encoder, data, tmp_path, monkeypatch):
    words = *quick, "--second-encoder", "none", "--nameless-encoder", second_encoder
    cli("train", *words, "--out", tmp_path / "named")
    assert len(Detector.load(tmp_path / "named").encoders) == 1

    monkeypatch.setattr("clip_voso.detector.ensemble.text_scorer.names_help", lambda *_: False)
    cli("train", *words, "--reject", data / "junk", "--out", tmp_path / "run")
    detector = Detector.load(tmp_path / "run").partial_fit(data / "ood")
    paths = sorted((data / "test").rglob("0[0-3].png"))
    assert len(detector.predict(paths, adapt=True)) == len(detector.with_score("mcm").predict(paths)) == 12
    monkeypatch.setattr(type(detector.encoder), "forward", None)
    assert [p.class_name for p in detector.predict(paths)] == [path.parent.name.replace("_", " ") for path in paths]


def test_each_held_out_prompt_misses_its_own_fold_and_follows_the_classes(
    quick, data, tmp_path, monkeypatch, names_help
):
    seen = {}
    step = PromptTrainer.step

    def recording(self, batch, *more):
        seen.setdefault(self, batch["clean"])
        return step(self, batch, *more)

    monkeypatch.setattr(PromptTrainer, "step", recording)
    cli("train", *quick, "--per-class-context", "--out", tmp_path)
    detector = Detector.load(tmp_path)
    examples = detector.fit_state.examples
    (whole, *parts) = seen.values()
    assert len(whole) == 72 and len(parts) == 3
    for fold, features in enumerate(parts):
        was_seen = torch.cdist(examples.features[0].double(), features.double()).amin(dim=1) < 5e-4
        assert was_seen.equal(examples.digests % 3 != fold)
    assert detector.partial_fit(data / "ood").head.scorers.scorers[-1].held_out.shape == (3, 5, 24)


def test_a_detector_that_uses_names_survives_reordering_and_onnx(quick, data, tmp_path, names_help):
    import onnxruntime

    cli("train", *quick, "--reject", data / "ood/white_owl", "--out", tmp_path / "run")
    cli("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "graph.onnx")
    detector = Detector.load(tmp_path / "run")
    paths = sorted(data.rglob("00.png"))
    expected = pytest.approx([prediction.score for prediction in detector.predict(paths)], rel=0.02, abs=0.3)
    assert detector.head.scorers.text_names
    assert [p.score for p in detector.with_classes(list(COLOURS)[::-1]).predict(paths)] == expected
    pixels = np.stack([detector.encoder.preprocess.pixels(Image.open(path)).permute(1, 2, 0) for path in paths])
    assert (
        onnxruntime.InferenceSession(tmp_path / "graph.onnx").run(["score"], {"pixels": pixels})[0].tolist() == expected
    )


def test_the_shortlist_finds_a_classs_hard_negatives_among_a_few_thousand_words(backbone, monkeypatch):
    nouns = shortlist.all_nouns()
    pivots = np.array(vocabulary.packaged_words("coarse-index"), dtype=int)
    vectors = torch.randn(pivots.max() + 1, 32, generator=torch.Generator().manual_seed(0))
    asked = []
    by_word = dict(zip(nouns, pivots, strict=True))

    def embed(tower, words, kind):
        asked.append(words)
        return vectors[[by_word[word] for word in words]]

    monkeypatch.setattr(shortlist, "embed_words", embed)
    shortlist.mine_hard_negatives(None, embed(None, ["beagle", "violin"], ""), own=["apple"])
    assert {"beagle", "violin", "apple"} < set(asked[-1]) and sum(map(len, asked)) < 4000
    assert any("hound" in word for word in asked[-1])


@pytest.mark.parametrize(("kinds", "has_hard_negatives"), [(99, True), (100, False)])
def test_hardneg_leaves_the_hard_negatives_out_for_classes_of_many_kinds(backbone, data, kinds, has_hard_negatives):
    share = 0.1
    encoder = open_clip_encoder(backbone, CPU)
    rows, _ = shortlist._pivots(encoder.text, share)
    names = [shortlist.all_nouns()[row] for row in rows[:kinds]]  # Each is its own nearest pivot.
    names += [f"{name} " for name in names[:5]]  # These are more classes of the same kinds.
    classes = ClassList.of([f"class-{number}" for number in range(len(names))], names)
    fit_state = FitState((encoder,), classes, ClassText(own_words=("smudge",), vocabulary_share=share))
    pipeline = Pipeline.from_text(fit_state, "hardneg", Provenance(learner="zero-shot"))

    embedded = vocabulary.embed_words(encoder.text, names, "")
    words = [vocabulary.embed_words(encoder.text, ["smudge"], "")]
    words.append(shortlist.mine_negative_labels(encoder.text, embedded, share=share).flatten(0, 1))
    if has_hard_negatives:
        words.append(shortlist.mine_hard_negatives(encoder.text, embedded, share=share))
    image = Image.open(data / "test/red_fox/00.png").convert("RGB")
    x = encoder.text.backbone.scale * encoder(encoder.normalise(encoder.preprocess.pixels(image)[None])).features[0]
    expected = (embedded @ x).logsumexp(0) - (torch.cat(words) @ x).logsumexp(0)
    assert Detector(pipeline).predict([image])[0].score == pytest.approx(float(expected), abs=1e-2)


@pytest.mark.parametrize("own", [(), ("red blur", "smudge")])
def test_csp_is_neglabel_on_the_farthest_nouns_and_phrases(backbone, data, monkeypatch, own):
    lists = {"nouns": [f"noun {n}" for n in range(45)], "adjectives": [f"adjective {n}" for n in range(24)]}
    lists |= {"people-and-amounts": lists["nouns"][:5], "pertainyms": lists["adjectives"][:4]}
    monkeypatch.setattr(vocabulary, "packaged_words", lambda kind: lists.get(kind, ["beast"]))
    encoder = open_clip_encoder(backbone, CPU)
    path = data / "test/red_fox/00.png"
    fit_state = FitState((encoder,), ClassList.of(list(COLOURS)), ClassText(own_words=own))
    detector = Detector(Pipeline.from_text(fit_state, "csp", Provenance(learner="zero-shot")))

    def embed(words):
        return encoder.text.embed_templates(words, ["the nice {}."]).numpy()

    classes = embed(detector.classes.names)
    phrases = list(map(vocabulary.phrase, lists["adjectives"][4:]))
    assert all(phrase.split()[-1] in vocabulary.PHRASE_NOUNS for phrase in phrases)
    pools = (embed(lists["nouns"][5:]), 6), (embed(phrases), 3)
    negatives = np.vstack([words[(words @ classes.T).max(axis=1).argsort()[:count]] for words, count in pools])
    negatives = np.vstack([negatives, *(embed([word]) for word in own)])

    image = encoder(encoder.normalise(encoder.preprocess.pixels(Image.open(path))[None])).features[0].numpy()
    image = image * encoder.backbone.scale
    expected = expit(logsumexp(classes @ image) - logsumexp(negatives @ image))
    assert detector.predict(path)[0].score == pytest.approx(expected, rel=5e-3)


def test_the_comparison_writes_a_row_for_each_baseline(backbone, second_encoder, data, tmp_path):
    for part, source in {"train": "train", "val": "test", "ood/unknown": "ood"}.items():
        shutil.copytree(data / source, tmp_path / "tasks/colours" / part)
    models = (
        "--backbone",
        backbone,
        "--second-encoder",
        second_encoder,
        "--negative-share",
        0.005,
        "--precision",
        "fp32",
    )
    words = (
        tmp_path / "tasks",
        "--out",
        tmp_path / "out",
        "--seeds",
        0,
        "--settings",
        "three shots",
        "one class",
        *models,
    )
    runpy.run_path(str(ROOT / "scripts/experiments/compare_tasks.py"))["main"](list(map(str, words)))
    first = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[0])
    assert first["row"] == "default" and first["sets"]["unknown"][1:3] == [100, 100]
    tables = (tmp_path / "out/tables.md").read_text()
    assert all(
        f"\n| {row}" in tables for row in ("default | both", "locoop-fast | CLIP", "neglabel", "csp", "pytorch-ood")
    )


@pytest.mark.parametrize(("too_many", "prompts", "contexts"), [(73, 3, 3), (72, 3, 1), (24, 1, 1)])
def test_only_what_can_memorise_its_images_is_cross_fitted(too_many, prompts, contexts, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("clip_voso.prompt.held_out_prompts.TOO_MANY_TO_MEMORISE", too_many)
    cli("train", *quick, "--out", tmp_path)
    held_out = Detector.load(tmp_path).fit_state.text.held_out
    assert (len(held_out), len(torch.stack([text.context for text in held_out]).unique(dim=0))) == (prompts, contexts)
