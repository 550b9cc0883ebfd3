"""The export formats, as other programs read them."""

import json
import re
import runpy
import shutil

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from support.helpers import COLOURS, ROOT, cli, refused

from clip_voso import Detector
from clip_voso.encoders.encoder import extract


def run_documented(page, marker, variables=None):
    """Run the Python block of a manual page that contains `marker`, and return its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (code,) = [block for block in blocks if marker in block]
    variables = variables or {}
    exec(code, variables)
    return variables


@pytest.fixture
def workspace(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "test/red_fox/03.png", "photo.jpg")
    return tmp_path


def test_the_stock_open_clip_snippets_give_our_answers(run, quick, backbone, workspace, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: backbone)
    tiles = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    Image.fromarray(tiles).resize((60, 40)).save("photo.jpg")  # It is wide, and has no blank ends.
    cli("export", run, "--out", "prompt.safetensors")
    theirs = run_documented("export.md", "def read(")
    cli("export", run, "--format", "context", "--out", "context.safetensors")
    ours = Detector.load("context.safetensors", score="mcm", precision="fp32").predict("photo.jpg")[0]
    assert (theirs["name"], theirs["mcm"]) == (ours.class_name, pytest.approx(ours.score, abs=1e-5))

    cli("train", *quick, "--head", "linear", "--out", "runs/linear")
    theirs = run_documented("export.md", "head.weight", theirs)
    ours = Detector.load("runs/linear", precision="fp32").predict("photo.jpg")[0]
    assert (theirs["name"], theirs["is_id"]) == (ours.class_name, ours.is_id)
    assert theirs["score"] == pytest.approx(ours.score, abs=1e-3)


@pytest.fixture
def documented_prompt(run, backbone, workspace, monkeypatch):
    """Runs the open_clip lines for the exported prompt on an image, with the tiny backbone in place of ViT-B/16."""
    create = open_clip.create_model_and_transforms
    monkeypatch.setattr(
        open_clip, "create_model_and_transforms", lambda name, tag, **more: create(f"local-dir:{backbone}", **more)
    )
    cli("export", run, "--format", "context", "--out", "context.safetensors")

    def on(image):
        Image.open(image).resize((40, 40)).save("photo.jpg")
        return run_documented("export.md", "(negatives @ x)")

    return on


def test_stock_open_clip_gives_the_exported_prompts_class_score_and_verdict(documented_prompt, data):
    detector = Detector.load("context.safetensors", precision="fp32")
    verdicts = set()
    images = sorted(data.glob("*/*/*.png"))
    ranking = np.argsort([found.score for found in detector.predict([Image.open(i).resize((40, 40)) for i in images])])
    for image in (images[row] for row in ranking[[0, len(images) // 2, -1]]):
        theirs = documented_prompt(image)
        (ours,) = detector.predict("photo.jpg")
        assert (theirs["name"], theirs["is_id"]) == (ours.class_name, ours.is_id)
        assert theirs["score"] == pytest.approx(ours.score, abs=1e-3)
        verdicts.add(ours.is_id)
    assert verdicts == {True, False}
    assert not [name for name in load_file("context.safetensors") if name.startswith(("memory", "calibration.held"))]


def test_transformers_gives_the_same_embedding(documented_prompt, data, monkeypatch):
    import transformers

    expected = documented_prompt(data / "test/red_fox/03.png")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=8, projection_dim=24)
    tower = transformers.CLIPVisionModelWithProjection(config).eval()
    tower.load_state_dict(as_transformers(expected["model"].visual.state_dict()))
    monkeypatch.setattr(transformers.CLIPVisionModelWithProjection, "from_pretrained", lambda name: tower)
    found = run_documented("export.md", "from transformers", dict(expected))
    torch.testing.assert_close(found["x"], expected["x"], atol=0.05, rtol=0)  # Its resizing rounds differently.


def as_transformers(weights):
    """The weights of an open_clip image tower, under the names that transformers gives them."""
    names = {
        "class_embedding": "embeddings.class_embedding",
        "positional_embedding": "embeddings.position_embedding.weight",
        "conv1": "embeddings.patch_embedding",
        "ln_pre": "pre_layrnorm",
        "ln_post": "post_layernorm",
        "transformer.resblocks": "encoder.layers",
        "ln_": "layer_norm",
        "attn": "self_attn",
        "c_fc": "fc1",
        "c_proj": "fc2",
    }
    renamed = {"visual_projection.weight": weights.pop("proj").T}
    for key, value in weights.items():
        for old, new in names.items():
            key = key.replace(old, new)
        if "in_proj_" in key:
            for part, rows in zip("qkv", value.chunk(3), strict=True):
                renamed["vision_model." + key.replace("in_proj_", f"{part}_proj.")] = rows
        else:
            renamed["vision_model." + key] = value
    return renamed


def test_the_exported_threshold_comes_from_prompts_that_did_not_see_each_image(run, workspace):
    cli("export", run, "--format", "context", "--out", "context.safetensors")
    exported = Detector.load("context.safetensors")
    state = Detector.load(run).fit_state
    held_out = Detector.load(run).calibration.held_out
    expected = []
    for features, digest in zip(held_out.features[0], held_out.digests, strict=True):
        x = state.text.scale * features
        classes = state.text.held_out[digest % 3].class_embeddings
        expected.append(float((classes @ x).logsumexp(0) - (exported.score.negatives @ x).logsumexp(0)))
    assert exported.calibration.scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_context_applies_to_other_names(run, workspace):
    (workspace / "names.txt").write_text("owl\nred fox\n")
    cli("export", run, "--format", "context", "--classes", "names.txt", "--out", "context.safetensors")
    assert load_file("context.safetensors")["text.class_embeddings"].shape == (2, 24)
    moved, trained = Detector.load("context.safetensors"), Detector.load(run)
    assert moved.classes.names == ("owl", "red fox")
    torch.testing.assert_close(moved.fit_state.text.class_embeddings[1], trained.fit_state.text.context_embeddings[2])


def test_coop_files_go_both_ways_and_never_run_code(run, backbone, workspace, capsys):
    cli("export", run, "--format", "coop", "--out", "model.pth.tar-2")
    assert "carries the context alone" in capsys.readouterr().err
    checkpoint = torch.load("model.pth.tar-2", weights_only=True)

    class Trap:
        def __reduce__(self):
            return shutil.copy, ("photo.jpg", "ran")

    optimizer = torch.optim.SGD([torch.nn.Parameter(checkpoint["state_dict"]["ctx"])], lr=0.1)
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50), "trap": Trap()}
    torch.save(checkpoint | {"scheduler": scheduler}, "model.pth.tar-50")
    (workspace / "names.txt").write_text("\n".join(COLOURS))
    cli("import", "model.pth.tar-50", "--classes", "names.txt", "--backbone", backbone, "--out", "imported")
    imported, original = (Detector.load(path).fit_state.text for path in ("imported", run))
    torch.testing.assert_close(imported.class_embeddings, original.prompt.classes[0].without_offsets, atol=2e-3, rtol=0)
    assert not (workspace / "ran").exists()
    assert "not a CoOp checkpoint" in refused("import", "photo.jpg", "--classes", "names.txt", "--out", "no")


def test_the_example_loss_and_score_plug_in(quick, data, workspace):
    shutil.copy(ROOT / "examples/energy_gap.py", workspace)
    cli("train", *quick, "--loss", "energy_gap:loss", "--score", "energy_gap:score", "--out", "run")
    losses = [json.loads(line)["loss"] for line in (workspace / "run/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
    assert "pass --score energy_gap:score" in refused("score", "photo.jpg", "--detector", "run", "--out", "scores.csv")
    detector = Detector.load("run").with_score("energy_gap:score")
    pixels = detector.encoder.preprocess.pixels(Image.open("photo.jpg"))[None]
    features = extract(detector.encoders, pixels, detector.pipeline.needs)
    top = detector.pipeline.evidence(features).logits.sort().values[0]
    assert detector.threshold and detector.predict("photo.jpg")[0].score == pytest.approx(float(top[-1] - top[-2]))
    assert runpy.run_path("energy_gap.py")["loss"].needs == {"masked"}


def test_the_documented_training_loop_has_gradients():
    model = run_documented("python.md", "make_outliers")["model"]
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


def test_pytorch_oods_benchmarks_take_our_detectors(run, data):
    from pytorch_ood.benchmark import Benchmark
    from sklearn.metrics import roc_auc_score

    detector = Detector.load(run)
    plugged = detector.to_pytorch_ood()
    paths, labels = [*(data / "test").rglob("*.png"), *(data / "ood").rglob("*.png")], [0] * 36 + [-1] * 20

    class Toy(Benchmark):
        ood_names = ("toy",)
        train_set = None

        def test_sets(self, known=True, unknown=True):
            return [[(plugged.transform(Image.open(path)), label) for path, label in zip(paths, labels, strict=True)]]

    (result,) = Toy().evaluate(plugged, loader_kwargs={"batch_size": 16})
    ours = roc_auc_score(np.array(labels) == 0, [p.score for p in detector.predict(paths)])
    assert result["AUROC"] == pytest.approx(ours, abs=1e-2) and ours > 0.7


@pytest.mark.real_clip
def test_real_clip_tells_its_classes_from_others():
    from sklearn.datasets import load_sample_image

    temple, flower = load_sample_image("china.jpg"), load_sample_image("flower.jpg")
    detector = Detector.zero_shot(["car", "dog", "flower"]).with_score("max-logit")
    known, unknown = detector.predict([flower, temple])
    assert known.class_name == "flower" and known.score > unknown.score + 3


@pytest.mark.real_clip
def test_the_shipped_prompt_gives_stock_open_clips_scores_and_takes_other_names():
    from sklearn.datasets import load_sample_image

    shipped = ROOT / "prompts" / "imagenet-vit-b-16.safetensors"
    detector = Detector.load(shipped, precision="fp32")
    assert len(detector.classes) == 1000
    temple = Image.fromarray(load_sample_image("china.jpg"))
    file = safe_open(shipped, "pt")
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
    with torch.no_grad():
        x = 100 * model.eval().encode_image(transform(temple)[None], normalize=True)[0]
    logits = file.get_tensor("text.class_embeddings") @ x
    score = float(logits.logsumexp(0) - (file.get_tensor("score.negatives").float() @ x).logsumexp(0))
    (prediction,) = detector.predict([temple])
    assert prediction.class_name == detector.classes.names[logits.argmax()]
    assert prediction.score == pytest.approx(score, abs=0.05)
    assert prediction.is_id == (score >= json.loads(file.metadata()["header"])["threshold"]["value"])

    renamed = detector.with_score("mcm").with_classes(["car", "flower", "temple"])
    predictions = renamed.predict([load_sample_image("china.jpg"), load_sample_image("flower.jpg")])
    assert [prediction.class_name for prediction in predictions] == ["temple", "flower"]
