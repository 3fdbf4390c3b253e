"""PyTorch's cache of published weights."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from sampan.compat.vision.files import download

__all__ = ["download_url_to_file", "get_dir", "load_state_dict_from_url", "load_url", "set_dir"]

_chosen: str | None = None


def get_dir() -> str:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("TORCH_HOME", f"{caches}/torch")
    return os.path.expanduser(_chosen or os.path.join(home, "hub"))


def set_dir(d: str | os.PathLike[str]) -> None:
    global _chosen
    _chosen = os.fspath(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    download(url, Path(dst).expanduser(), "sha256", hash_prefix or "", progress)


def cached(
    url: str,
    folder: str | None = None,
    name: str | None = None,
    progress: bool = True,
    check_hash: bool = True,
) -> Path:
    """A name such as "resnet18-f37072fd.pth" holds the start of the SHA-256 of a download."""
    path = Path(folder or Path(get_dir(), "checkpoints"), name or Path(urlparse(url).path).name)
    if not path.exists():
        digest = re.search(r"-([a-f0-9]*)\.", path.name) if check_hash else None
        download_url_to_file(url, path, digest[1] if digest else None, progress)
    return path


def load_state_dict_from_url(
    url: str,
    model_dir: str | None = None,
    map_location: Any = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """Unlike PyTorch's, it runs a file's code only if the program says `weights_only=False`."""
    from sampan.compat.loading import load

    path = cached(url, model_dir, file_name, progress, check_hash)
    return load(path, map_location, weights_only=weights_only)


load_url = load_state_dict_from_url
