"""Decoded batches, made ahead of the model by a pool of threads. Pillow decodes without the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from clip_voso.base.console import progress, warn
from clip_voso.base.runtime import Runtime
from clip_voso.data.images import Preprocess, UnreadableImage, decode
from clip_voso.data.samples import Label, Sample, Source, count_of, digest

T = TypeVar("T")
U = TypeVar("U")


class Item(NamedTuple):
    """A sample after decoding. `pixels` is None if it was unreadable."""

    part: int
    key: str
    label: Label
    digest: int
    pixels: Tensor | None


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def prefetch(function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map`, in order, running a bounded distance ahead of its consumer."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def report_unreadable(source_name: str, key: str, error: Exception) -> None:
    warn(f"{source_name}: cannot read {key}: {error}", any_process=True)


def decoded_batches(
    source: Source, preprocess: Preprocess, runtime: Runtime, title: str
) -> Iterator[tuple[list[Item], Tensor]]:
    """This process's share of a source: each batch's items, and the stacked pixels of the readable ones."""
    parts = runtime.share(list(enumerate(source.parts)))

    def load(part: int, sample: Sample) -> Item:
        try:
            data = sample.read()
            return Item(part, sample.key, sample.label, digest(data), preprocess.pixels(decode(data)))
        except UnreadableImage as error:
            report_unreadable(source.name, sample.key, error)
            return Item(part, sample.key, sample.label, 0, None)

    def load_batch(batch: list[tuple[int, Sample]]) -> tuple[list[Item], Tensor]:
        items = [load(*entry) for entry in batch]
        readable = [item.pixels for item in items if item.pixels is not None]
        pixels = torch.stack(readable) if readable else torch.empty(0, 3, *preprocess.size, dtype=torch.uint8)
        return items, runtime.pinned(pixels)

    samples = ((number, sample) for number, part in parts for sample in part.samples())
    batches = batched(samples, runtime.batch_size(preprocess.size))
    with progress(title, count_of([part for _, part in parts])) as advance:
        for items, pixels in prefetch(load_batch, batches, runtime.cores):
            yield items, pixels
            advance(len(items))
