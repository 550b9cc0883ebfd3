"""Train several prompt recipes over several seeds on one bank, and evaluate them beside zero-shot.

python scripts/compare_prompts.py --train SOURCE --id SOURCE --ood NAME=SOURCE... --out DIR [train options]

Finished runs are kept and unfinished ones resume, so the same command can be given again.
"""

import argparse
import subprocess
from pathlib import Path

METHODS = {
    "voso": [],
    "no-outliers": ["--masked-weight", "0"],
    **{name: ["--recipe", name] for name in ("voso-paper", "coop-fast", "locoop-fast", "coop", "locoop")},
}
SCORES = "neglabel", "mcm", "gl-mcm", "voso", "msp", "max-logit", "energy", "mahalanobis", "knn"


def launch(*words):
    subprocess.run(["accelerate", "launch", "-m", "clip_voso", *map(str, words)], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--train", required=True)
    parser.add_argument("--id", required=True)
    parser.add_argument("--ood", required=True, nargs="+")
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:5])
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    args, training = parser.parse_known_args()

    runs = {
        args.out / f"{method}-{seed}": [*METHODS[method], "--seed", seed]
        for method in args.methods
        for seed in args.seeds
    }
    for run, options in runs.items():
        if not (run / "detector.safetensors").exists():
            launch("train", "--train", args.train, "--bank", args.out / "bank", "--out", run, *options, *training)
    launch(
        *("evaluate", "--id", args.id, "--ood", *args.ood, "--detector", *runs, "--zero-shot", "--score", *SCORES),
        *("--cache", args.out / "cache", "--out", args.out / "report", "--overwrite"),
    )


if __name__ == "__main__":
    main()
