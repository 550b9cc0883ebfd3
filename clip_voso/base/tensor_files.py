"""Safetensors files that state their kind and version, with a JSON header and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from clip_voso.base.errors import Damaged, VosoError
from clip_voso.base.files import atomic, check_version
from clip_voso.base.hashing import fingerprint, tensor_fingerprint


class TensorFile(NamedTuple):
    header: dict[str, Any]
    tensors: dict[str, Tensor]
    version: int


def save_tensors(path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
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


def load_tensors(path: Path, kind: str, newest: int) -> TensorFile:
    """Read what `save_tensors` wrote, refusing other, newer and damaged files."""
    if not path.is_file():
        raise VosoError(f"{path}: no such {kind}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"clip-voso {kind}":
                raise Damaged(f"{path} is not a clip-voso {kind}")
            check_version(path, version := int(metadata["version"]), newest)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != fingerprint(metadata["header"], tensor_fingerprint(tensors)):
            raise ValueError("its checksum does not match")
    except (SafetensorError, KeyError, ValueError) as error:
        raise Damaged(f"{path} is damaged or is not a clip-voso {kind}: {error}") from error
    return TensorFile(json.loads(metadata["header"]), tensors, version)
