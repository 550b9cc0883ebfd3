"""Time every way of using clip-voso, each from a cold process, beside stock open_clip and stock ONNX Runtime.

python -m scripts.benchmarks.commands TASK

TASK is a folder of JPEGs in train/CLASS, val/CLASS and ood/. It needs Linux, the onnx and serve extras, and the
models already downloaded. Our caches start empty.
"""

import argparse
import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count, cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
from PIL import ExifTags, Image

PROGRAMS = Path(__file__).with_name("programs.py")
GROUPS = "score", "small", "busy", "serve", "stock_onnx", "onnx", "avx2", "commands"
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
CLIENTS = 16


class Timing(NamedTuple):
    """A process's wall time, peak memory and standard output."""

    seconds: float
    megabytes: float
    output: str


class Bench:
    """The measurements. Each name in `GROUPS` is a method."""

    def __init__(self, args, work):
        self.args = args
        self.work = work
        self.numbers = count()
        self.environment = os.environ | {"CLIP_VOSO_CACHE": str(work / "cache"), "HF_HUB_OFFLINE": "1"}
        self.environment.pop("OMP_NUM_THREADS", None)
        self.rates = {}
        tests = [*args.task.glob("val/**/*.jpg"), *args.task.glob("ood/**/*.jpg")]
        self.paths = sorted(tests, key=lambda path: (path.name, path))

    def images(self, size, large=False):
        """Test images, repeated as needed. `large` ones have 12 megapixels, and lie on their side as a phone's do."""
        folder = self.work / f"images-{size}-{large}"
        if not folder.exists():
            folder.mkdir()
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = 6  # Turned by a quarter
            for number, path in enumerate(islice(cycle(self.paths), size)):
                if large:
                    turned = Image.open(path).convert("RGB").rotate(90, expand=True)
                    turned.resize((4000, 3000)).save(folder / f"{number:06d}.jpg", quality=90, exif=exif)
                else:
                    shutil.copy(path, folder / f"{number:06d}.jpg")
        return folder

    def out(self, suffix=""):
        """A new output path, which is also kept as `last`."""
        self.last = self.work / f"out-{next(self.numbers)}{suffix}"
        return self.last

    def run(self, title, words, rounds=1, **environment):
        """Run Python with the arguments from `words()`, and print the median round's wall time and peak memory."""
        timings = []
        for _ in range(rounds):
            with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
                started = time.perf_counter()
                command = [sys.executable, *map(str, words())]
                process = subprocess.Popen(command, env=self.environment | environment, stdout=output, stderr=errors)
                _, process.returncode, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - started
                output.seek(0)
                errors.seek(0)
                if process.returncode:
                    sys.exit(f"{title} failed:\n{errors.read()}")
                timings.append(Timing(seconds, usage.ru_maxrss / 1024, output.read()))
        timing = sorted(timings)[rounds // 2]
        print(f"{title:<58}{timing.seconds:8.2f} s{timing.megabytes:7.0f} MB", flush=True)
        return timing

    def command(self, title, *words):
        """Time one clip-voso command."""
        return self.run(title, lambda: ("-m", "clip_voso", *words))

    def scoring(self, detector):
        """A function from a folder of images to the arguments that score it with `detector`."""
        return lambda images: ("-m", "clip_voso", "score", images, "--detector", detector, "--out", self.out(".csv"))

    def series(self, title, words, most, large=True, **environment):
        """A program on each size up to `most`. Its steady rate leaves out what one image costs."""
        sizes = sorted({1, *(min(size, most) for size in self.args.sizes)})
        jobs = [(size, False) for size in sizes]
        if large and self.args.large > 0:
            jobs.insert(0, (self.args.large, True))
        timings = {}
        for size, is_large in jobs:
            folder = self.images(size, is_large)
            name = f"{title}, {size}{' of 12 megapixels' * is_large}"
            rounds = self.args.rounds if size == 1 else 1
            timings[size, is_large] = self.run(name, lambda folder=folder: words(folder), rounds, **environment)
        rate = (sizes[-1] - 1) / (timings[sizes[-1], False].seconds - timings[1, False].seconds)
        self.rates[title] = rate
        stock = self.rates.get("stock open_clip, AVX2" if environment else "stock open_clip")
        print(f"  = {rate:.1f} images/s" + (f", {rate / stock:.2f}x stock open_clip" if stock else ""), flush=True)
        return timings

    @cached_property
    def detector(self):
        """The default detector, which is trained on first use, beside stock open_clip's pass over the same images."""
        run = self.work / "run"
        train = self.args.task / "train"
        self.run("stock open_clip, the training images", lambda: program("open_clip_loop")(train))
        self.command("train, with empty caches", "train", "--train", train, "--out", run)
        return run

    @cached_property
    def clip(self):
        """A zero-shot detector of CLIP alone, which is exported on first use."""
        names = self.work / "names.txt"
        names.write_text("\n".join(path.name for path in (self.args.task / "train").iterdir()))
        file = self.work / "clip.safetensors"
        self.command("export, zero-shot CLIP", "export", "", "--classes", names, "--out", file)
        return file

    def score(self):
        """Score with stock open_clip, with CLIP alone, with the default detector and from Python."""
        self.series("stock open_clip", program("open_clip_loop"), self.args.most_slow)
        self.series("score", self.scoring(self.detector), max(self.args.sizes))
        self.series("score, CLIP alone", self.scoring(self.clip), max(self.args.sizes))
        self.series("Detector.predict", program("predict", self.detector), self.args.most_slow)

    def small(self):
        """Train and score with `--size small`."""
        detector = self.work / "small"
        self.command(
            "train --size small", "train", "--train", self.args.task / "train", "--size", "small", "--out", detector
        )
        self.series("score, small", self.scoring(detector), max(self.args.sizes))

    def busy(self):
        """Score while a busy loop runs on every core."""
        with ExitStack() as loops:
            for core in os.sched_getaffinity(0):
                os.sched_setaffinity(loops.enter_context(background("-c", "while True: pass")).pid, {core})
            self.series("score, busy cores", self.scoring(self.detector), self.args.most_slow, large=False)
        print(f"  = {self.rates['score, busy cores'] / self.rates['score']:.0%} of score")

    def serve(self):
        """Send requests from many clients at once, and compare the answers with those of `score`."""
        size = min(max(self.args.sizes), self.args.most_served)
        bodies = [path.read_bytes() for path in sorted(self.images(size).iterdir())]
        words = ("-m", "clip_voso", "serve", "--detector", self.detector, "--port", "0")
        started = time.perf_counter()
        with background(*words, env=self.environment, stderr=subprocess.PIPE, text=True) as server:
            address = next(line for line in server.stderr if line.startswith("serving at")).split()[-1]

            def ask(body):
                return requests.post(f"{address}/predict", body, timeout=120).json()["score"]

            ask(bodies[0])
            print(f"{'serve, from its start to the first answer':<58}{time.perf_counter() - started:8.2f} s")
            started = time.perf_counter()
            scores = []
            memory = []
            with ThreadPoolExecutor(CLIENTS) as clients:
                for score in clients.map(ask, bodies):
                    scores.append(score)
                    if len(scores) % max(1, size // 4) == 0:
                        memory.append(psutil.Process(server.pid).memory_info().rss >> 20)
            rate = size / (time.perf_counter() - started)
        gap = max(abs(float(row["score"]) - score) for row, score in zip(self.rows(32), scores, strict=False))
        print(f"serve, {size} requests from {CLIENTS} clients")
        print(f"  = {rate:.1f} images/s, {rate / self.rates['score']:.0%} of score")
        print(f"  MB after each quarter: {memory}; the first 32 scores differ from score's by at most {gap:.1e}")

    def stock_onnx(self):
        """Run a stock export of the image tower in ONNX Runtime."""
        self.run("export, stock ONNX", lambda: program("export_stock", self.out(".onnx"))(self.images(1)))
        self.series("stock ONNX Runtime", program("onnxruntime_loop", self.last), self.args.most_slow)

    def onnx(self):
        """Score with an int8 ONNX export of the default detector, and compare its verdicts with the detector's."""
        most = min(max(self.args.sizes), self.args.most_slow)
        model = self.out(".onnx")
        options = "--format", "onnx", "--precision", "int8"
        self.command("export, int8 ONNX", "export", self.detector, *options, "--out", model)
        self.series("score, int8 ONNX", self.scoring(model), most)
        rows = list(csv.DictReader(self.last.read_text().splitlines()))
        same = sum(ours["is_id"] == row["is_id"] for ours, row in zip(self.rows(most), rows, strict=True))
        print(f"  {model.stat().st_size / 1e6:.0f} MB, with the detector's verdict on {same} of {len(rows)} images")

    def avx2(self):
        """Imitate a CPU with neither VNNI nor bf16: the libraries are told to use nothing past AVX2."""
        most = self.args.most_slow
        self.series("stock open_clip, AVX2", program("open_clip_loop"), most // 3, False, **AVX2_ONLY)
        self.series("score, CLIP alone, AVX2", self.scoring(self.clip), most, False, **AVX2_ONLY)
        self.series("score, AVX2", self.scoring(self.detector), most // 2, False, **AVX2_ONLY)

    def commands(self):
        """Time each of the other commands once."""
        size = min(max(self.args.sizes), self.args.most_slow)
        images = self.images(size)
        known = self.work / "known"
        using = ("--detector", self.detector, "--out")
        for path in [path for path in self.paths if path.is_relative_to(self.args.task / "val")][:size]:
            (known / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, known / path.parent.name)
        self.command("--help", "--help")
        self.command("export, bundle", "export", self.detector, "--format", "bundle", "--out", self.out())
        for words in (
            ("inspect", known),
            ("shard", known, "--out", self.out()),
            ("preview", known, *using, self.out(".png")),
            ("score --adapt", images, *using, self.out(".csv")),
            ("sort", images, *using, self.out()),
            ("review", images, *using, self.out()),
            ("calibrate", known, *using, self.out(".safetensors")),
            ("learn", known, *using, self.out(".safetensors")),
            ("evaluate", "--id", known, "--ood", self.images(1), *using, self.out()),
        ):
            self.command(f"{words[0]}, {size}", *words[0].split(), *words[1:])

    def rows(self, size, large=False):
        """The rows that `score` writes for `size` test images."""
        words = [sys.executable, *map(str, self.scoring(self.detector)(self.images(size, large)))]
        subprocess.run(words, env=self.environment, check=True, capture_output=True)
        return list(csv.DictReader(self.last.read_text().splitlines()))


def program(name, *more):
    """A function from a folder of images to the arguments that run one of programs.py's programs on it."""
    return lambda images: (PROGRAMS, name, images, *more)


@contextmanager
def background(*words, **options):
    """Run a Python program until the block ends."""
    with subprocess.Popen([sys.executable, *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 100, 10_000])
    parser.add_argument(
        "--most-slow", type=int, default=10_000, help="a limit on the size, for all but score and serve"
    )
    parser.add_argument("--most-served", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=16, help="how many 12-megapixel JPEGs")
    parser.add_argument("--rounds", type=int, default=3, help="of each one-image job")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="busy and serve need score first")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(args, Path(work))
        for group in args.groups:
            getattr(bench, group)()


if __name__ == "__main__":
    main()
