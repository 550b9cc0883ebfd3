"""The models, images and runs that the manual's examples take for granted, at a tiny size."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from scipy.io import savemat
from support.alignment import aligned_projection
from support.helpers import ROOT, cli, make_backbone, make_images, make_second_encoder

from clip_voso.base.defaults import DEFAULT_BACKBONE, DEFAULT_NAMELESS_ENCODER, SIZES

PETS = {"cat": (30, 60, 220), "dog": (40, 200, 60), "hamster": (220, 40, 30)}
WILDLIFE = {"owl": (250, 250, 250), "bee": (240, 220, 20)}
WORDNET_IDS = dict(zip(("n01440764", "n01443537", "n01484850"), PETS.values(), strict=True))
SMALL_VIT = {"img_size": 112, "patch_size": 56, "depth": 2}
FIRST_RUN = "train", "--train", "photos/train", "--out", "runs/pets"


def write_workspace(models):
    """Fill the working folder. The models go into the folder `models`, so that copies of it can share them."""
    write_images()
    write_models(models)
    write_label_files()
    for name in "examples", "suites":
        shutil.copytree(ROOT / name, name)

    cli(*FIRST_RUN)
    for name in "shop", "pets-0", "pets-1", "pets-2", "cifar10":
        shutil.copytree("runs/pets", f"runs/{name}", ignore=shutil.ignore_patterns("bank"))
    # The shipped prompt opens only on the real weights that it was learned on.
    cli("export", "runs/pets", "--format", "context", "--out", "prompts/imagenet-vit-b-16.safetensors")


def write_images():
    make_images(Path("photos/train"), PETS, 10, seed=0)
    make_images(Path("photos/val"), PETS, 34, seed=1)  # Accepting 99% takes 99 images.
    make_images(Path("photos/test"), PETS, 4, seed=2)
    make_images(Path("wildlife"), WILDLIFE, 5, seed=3)
    make_images(Path("new-photos"), {"rabbit": (20, 220, 220)}, 6, seed=4)
    make_images(Path("blurry"), {"blurry": (15, 15, 15)}, 4, seed=5)
    make_images(Path("cifar10"), PETS | WILDLIFE, 8, seed=6)
    make_images(Path("ONE_PER_CLASS"), WORDNET_IDS, 1, seed=7)
    make_images(Path("HELD_OUT"), WORDNET_IDS, 1, seed=17)
    savemat("test_32x32.mat", {"X": np.full((32, 32, 3, 4), 99, np.uint8), "y": np.ones((4, 1), np.uint8)})
    copies = {
        "wildlife": ("cifar100", "strays", "photos/street", "other-breeds", "dtd/images", "sun", "my-task/ood"),
        "photos/train": ("my-task/train",),
        "photos/test": ("my-task/val",),
        "cifar10": ("cars/train", "cars/val"),
    }
    for original, names in copies.items():
        for name in names:
            shutil.copytree(original, name)

    Path("inbox").mkdir()
    for path in [*Path("photos/test").glob("*/*"), *Path("wildlife").glob("*/*")]:
        shutil.copy(path, f"inbox/{path.parent.name}-{path.name}")
    for name in "cat.jpg", "photo.jpg", "a.jpg":
        shutil.copy("inbox/cat-00.png", name)
    for name in "car.jpg", "b.jpg":
        shutil.copy("inbox/owl-00.png", name)

    make_images(Path("imagenet-images"), WORDNET_IDS, 8, seed=8)
    cli("shard", "imagenet-images", "--shard-size", 12, "--out", "imagenet-shards")
    for number, shard in enumerate(sorted(Path("imagenet-shards").glob("*.tar"))):
        shutil.copy(shard, f"train-{number}.tar")
        shutil.copy(shard, f"val-{number}.tar")


def write_models(models):
    """A model's name can also be a relative folder, so a link to a tiny model takes the place of each real one."""
    backbone = make_backbone(models / "backbone")
    file = Path(backbone, "open_clip_model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights["visual.proj"] = aligned_projection(backbone, Path("photos/train")).contiguous()
    save_file(weights, file)

    folders = {
        DEFAULT_BACKBONE: backbone,
        "ViT-B-32": backbone,
        SIZES["small"]["backbone"]: backbone,
        SIZES["small"]["extra_encoders"].partition("@")[0]: make_second_encoder(models / "small", **SMALL_VIT),
        DEFAULT_NAMELESS_ENCODER: make_backbone(models / "nameless", seed=1),
    }
    for name, folder in folders.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(folder, target_is_directory=True)


def write_label_files():
    Path("classes.txt").write_text("\n".join(PETS))
    rows = [f"{path.name},owl,{path.absolute()}" for path in sorted(Path("inbox").glob("owl-*"))]
    Path("labels.csv").write_text("\n".join(["key,class_name,path", *rows]))
    Path("Downloads").mkdir()
    shutil.copy("labels.csv", "Downloads")
