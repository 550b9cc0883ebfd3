"""Measure the prompt-learning methods on several tasks under every text score, and print the tables.

python -m scripts.experiments.compare_prompts TASK... --out DIR

A task is a folder with train/CLASS, val/CLASS and ood/. Everything is pure CLIP, on each method's fast schedule. Each
image is encoded once, and finished measurements are kept in DIR/results.jsonl, so the command can be given again.
"""

import argparse
import json
import logging
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import clip_voso
from clip_voso import Detector
from clip_voso.base.defaults import DEFAULT_BACKBONE
from clip_voso.data.classes.class_list import ClassList
from clip_voso.data.sources.in_memory import as_source
from clip_voso.detector.ranking import Ranking
from clip_voso.detector.scores.lookup import find_score
from clip_voso.encoders.encoder import EMBEDDING, PATCHES
from clip_voso.encoders.feature_stream import feature_batches

OURS = {
    "voso-prompt": {"recipe": "voso-prompt"},
    "voso-prompt, no outliers": {"recipe": "voso-prompt", "masked_weight": 0},
}
RIVALS = {
    "zero-shot": {},
    **{name: {"recipe": f"{name}-fast"} for name in ("coop", "kgcoop", "locoop", "sct", "negprompt", "gallop")},
    "npos": {"recipe": "npos"},
    "id-like": {"recipe": "id-like-fast", "shots": 4, "crops": 8},
    "coop, rate 0.001": {"recipe": "coop-fast", "learning_rate": 0.001},
    "coop, rate 0.01": {"recipe": "coop-fast", "learning_rate": 0.01},
}
WORD_SCORES = "neglabel", "csp", "hardneg"
OTHER_SCORES = "mcm", "gl-mcm", "max-logit", "id-like", "negprompt"


def images_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))


class Task:
    """One task's test images as features, and the words that are mined for its classes."""

    def __init__(self, folder, arguments):
        self.arguments = arguments
        self.train = images_in(folder / "train")
        self.classes = ClassList.of(list(dict.fromkeys(path.parent.name for path in self.train)))
        self.zero_shot = Detector.zero_shot(self.classes, backbone=arguments.backbone)
        known = images_in(folder / "val")
        self.labels = np.array([self.classes.ids.index(path.parent.name) for path in known])
        source = as_source(known + images_in(folder / "ood"))
        specs = EMBEDDING, PATCHES
        batches = feature_batches(self.zero_shot.encoders, source, specs, folder.name, arguments.cache)
        self.batches = [batch.features for batch in batches]
        self.word_scores = {name: self.zero_shot.with_score(name).score for name in WORD_SCORES}

    def measure(self, settings, seed):
        """Return a method's accuracy, the CPU seconds of its training, and its FPR95 and AUROC under each score."""
        started = time.process_time()
        pipeline = self.zero_shot.pipeline
        scores = dict(self.word_scores)
        if settings:
            labels = [path.parent.name for path in self.train]
            shared = {"backbone": self.arguments.backbone, "bank": self.arguments.cache, "calibration_images": 0}
            pipeline = clip_voso.train(
                self.train, labels, classes=self.classes, seed=seed, **shared, **settings
            ).pipeline
            learned = pipeline.fit_state.text.class_embeddings
            scores = {name: replace(score, class_embeddings=learned) for name, score in scores.items()}
        seconds = time.process_time() - started
        for name in OTHER_SCORES:
            score = find_score(name)
            if not score.lacks(pipeline.offers):
                scores[name] = score.fit(pipeline.fit_state, pipeline.head)

        batches = list(map(pipeline.evidence, self.batches))
        known = len(self.labels)
        classes = torch.cat([evidence.logits.argmax(dim=1) for evidence in batches]).cpu().numpy()
        accuracy = float(np.mean(classes[:known] == self.labels))
        figures = {}
        for name, score in scores.items():
            values = torch.cat(list(map(score, batches))).cpu().double().numpy()
            metrics = Ranking(values[:known], values[known:]).metrics()
            figures[name] = 100 * metrics["fpr95"], 100 * metrics["auroc"]
        return {"accuracy": 100 * accuracy, "seconds": seconds, "scores": figures}


def print_table(results, tasks):
    """A rival gets the published score with its lowest mean FPR95 on these test images, and then also ours."""
    runs = defaultdict(lambda: defaultdict(list))
    for row in results:
        runs[row["method"]][row["task"]].append(row)
    print(f"| Method | Seeds | Score | {' | '.join(tasks)} | Mean | Accuracy | Mean under `hardneg` |")
    print("|---" * (len(tasks) + 6) + "|")
    for method, by_task in runs.items():
        if not all(task in by_task for task in tasks):
            continue
        names = by_task[tasks[0]][0]["scores"]
        cells = {
            name: np.array([np.mean([row["scores"][name] for row in by_task[task]], axis=0) for task in tasks])
            for name in names
        }
        published = [name for name in names if name != "hardneg"]
        best = "hardneg" if method in OURS else min(published, key=lambda name: cells[name][:, 0].mean())
        accuracy = np.mean([np.mean([row["accuracy"] for row in by_task[task]]) for task in tasks])
        pairs = [*cells[best], cells[best].mean(axis=0), cells["hardneg"].mean(axis=0)]
        *columns, ours = (f"{fpr:.1f} / {auroc:.1f}" for fpr, auroc in pairs)
        seeds = min(len(by_task[task]) for task in tasks)
        print(f"| {method} | {seeds} | `{best}` | {' | '.join(columns)} | {accuracy:.1f} | {ours} |")


def main():
    methods = RIVALS | OURS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cache", type=Path, help="a feature store (default: OUT/cache)")
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    arguments = parser.parse_args()
    arguments.cache = arguments.cache or arguments.out / "cache"
    arguments.out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("clip_voso").setLevel(logging.ERROR)

    log = arguments.out / "results.jsonl"
    results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for folder in arguments.tasks:
        done = {(row["method"], row["seed"]) for row in results if row["task"] == folder.name}
        wanted = [
            (method, seed) for method in arguments.methods for seed in arguments.seeds if (method, seed) not in done
        ]
        task = Task(folder, arguments) if wanted else None
        for method, seed in wanted:
            results.append({"task": folder.name, "method": method, "seed": seed} | task.measure(methods[method], seed))
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    print_table(results, [folder.name for folder in arguments.tasks])


if __name__ == "__main__":
    main()
