"""Safe writing: atomic files, guarded outputs and versioned tensor files."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from clip_voso.base.errors import VosoError


@contextmanager
def atomic(path: Path, shown_as: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            raise VosoError(f"cannot write {shown_as or path}: {error.strerror or error}") from error
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def claim_output(path: Path, overwrite: bool) -> None:
    """Fail now, not after a long job, if the file `path` may not be written."""
    if path.is_dir():
        raise VosoError(f"{path} is a folder; name a file")
    if path.exists() and not overwrite:
        raise VosoError(f"{path} already exists; choose another --out, or pass --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise VosoError(f"cannot write {path}: permission denied")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "clip-voso"
    return Path(os.environ.get("CLIP_VOSO_CACHE", default))


def fingerprint(*parts: Any) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def tensor_fingerprint(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def save_tensors(
    path: Path, kind: str, version: int, tensors: Mapping[str, torch.Tensor], header: Mapping[str, Any]
) -> None:
    """Write a safetensors file that states its kind and version, with a JSON header and a checksum."""
    stored = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    text = json.dumps(header)
    metadata = {
        "format": f"clip-voso {kind}",
        "version": str(version),
        "header": text,
        "checksum": fingerprint(text, tensor_fingerprint(stored)),
    }
    with atomic(path) as scratch:
        scratch.write_bytes(save(stored, metadata))


def load_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """Read what `save_tensors` wrote, refusing other, newer and damaged files."""
    if not path.is_file():
        raise VosoError(f"{path}: no such {kind}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"clip-voso {kind}":
                raise VosoError(f"{path} is not a clip-voso {kind}")
            check_version(path, int(metadata["version"]), version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != fingerprint(metadata["header"], tensor_fingerprint(tensors)):
            raise ValueError("its checksum does not match")
    except (SafetensorError, KeyError, ValueError) as error:
        raise VosoError(f"{path} is damaged or is not a clip-voso {kind}: {error}") from error
    return tensors, json.loads(metadata["header"])


def check_version(path: Path | str, found: int, newest: int) -> None:
    if found > newest:
        raise VosoError(
            f"{path} has format version {found}, newer than the {newest} that this clip-voso reads; upgrade clip-voso"
        )
