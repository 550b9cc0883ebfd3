"""The paper's comparisons and ablations: far and near OOD, accuracy under shift, and training times.

python scripts/cifar_study.py --train cifar10 --id cifar10 --far NAME=SOURCE... --near cifar100 --out DIR
    [--aux SOURCE] [--shifted SOURCE...] [--corruptions CIFAR-10-C] [--only NAME...] [train options]

Finished runs are kept and unfinished ones resume, so the same command can be given again.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path

import numpy as np

from clip_voso import Detector
from clip_voso.base.files import write_text
from clip_voso.cifar.recipe import BASELINES
from clip_voso.data.sources import open_source
from clip_voso.evaluation.passes import Entrant, run_set
from clip_voso.report.tables import print_table

DISTORTED = "--mixed-weight 0 --outliers"
RUNS = {
    **{name: f"--recipe {name}" for name in BASELINES},
    "voso": "",
    "voso-short": "--recipe voso-short",
    "masked-only": "--mixed-weight 0",
    "mixed-only": "--masked-weight 0",
    "no-dubn": "--no-dual-bn",
    "masked-through-auxiliary": "--masked-through-auxiliary",
    "hard-labels": "--hard-labels",
    "noise-fill": "--fill noise",
    "gaussian-soft": f"{DISTORTED} gaussian",
    "gaussian-hard": f"{DISTORTED} gaussian --hard-labels",
    "elastic-soft": f"{DISTORTED} elastic",
    "elastic-hard": f"{DISTORTED} elastic --hard-labels",
    "uniform-thresholds": "--masked-beta 1 1 --mixed-beta 1 1",
    "high-temperature": "--masked-temperature 1000 --mixed-temperature 1000",
    "regmixup-dubn": "--recipe regmixup --dual-bn",
    "regmixup-hard": "--recipe regmixup --hard-labels",
}
SCORES = "msp", "odin", "energy", "max-logit", "react", "ash", "mahalanobis", "knn"


def launch(*words):
    subprocess.run(["accelerate", "launch", "-m", "clip_voso", *map(str, words)], check=True)


def accuracies(entrants, specs):
    """Each detector's mean accuracy over some labelled sets."""
    sets = [run_set(entrants, open_source(spec), is_id=True) for spec in specs]
    hits = [
        [np.mean(result.columns["prediction"] == result.columns["label"]) for result in results] for results in sets
    ]
    return [f"{100 * value:.1f}" for value in np.mean(hits, axis=0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--train", required=True)
    parser.add_argument("--id", required=True)
    parser.add_argument("--far", required=True, nargs="+")
    parser.add_argument("--near", required=True, nargs="+")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--aux", help="real outliers; without them, oe and mixoe are left out")
    parser.add_argument("--shifted", nargs="+", default=[], help="labelled sets of the same classes")
    parser.add_argument("--corruptions", type=Path, help="CIFAR-10-C's folder, measured at severity 5")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--scores", nargs="+", default=SCORES)
    args, training = parser.parse_known_args()

    # The cross-entropy run comes first, since it gives the others their CAMs.
    names = [n for n in dict.fromkeys(["cross-entropy", *args.only]) if args.aux or n not in ("oe", "mixoe")]
    for name in names:
        options = RUNS[name].split() + (["--aux", args.aux] if name in ("oe", "mixoe") else [])
        if not {*BASELINES, "--outliers"}.intersection(options):
            options += ["--cam-model", args.out / "cross-entropy"]
        if not (args.out / name / "detector.safetensors").exists():
            started = time.monotonic()
            launch("cifar", "train", "--train", args.train, "--out", args.out / name, *training, *options)
            write_text(args.out / name / "seconds.json", json.dumps(round(time.monotonic() - started)))
    for kind, sets in {"far": args.far, "near": args.near}.items():
        launch(
            *("evaluate", "--id", args.id, "--ood", *sets, "--detector", *(args.out / name for name in names)),
            *("--score", *args.scores, "--out", args.out / kind, "--overwrite"),
        )

    detectors = {name: Detector.load(args.out / name, score="msp") for name in names}
    entrants = [Entrant(name, detector, {"msp": detector}) for name, detector in detectors.items()]
    columns = {
        "Run": names,
        "Seconds since last resumed": [(args.out / name / "seconds.json").read_text() for name in names],
    }
    columns |= {Path(spec).stem: accuracies(entrants, [spec]) for spec in args.shifted}
    if args.corruptions:
        files = [file for file in sorted(args.corruptions.glob("*.npy")) if file.stem != "labels"]
        columns["Corrupted"] = accuracies(entrants, [f"{file}::5" for file in files])
    print_table("Training time, and accuracy under shift", [list(columns), *zip(*columns.values(), strict=True)])
    write_text(args.out / "time-and-shift.json", json.dumps(columns, indent=1))


if __name__ == "__main__":
    main()
