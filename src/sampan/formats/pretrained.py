"""Published models, from a folder or from the Hugging Face Hub."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from sampan.core.tensor import Tensor
from sampan.extras import require
from sampan.formats.snapshot import read_safetensors

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Pretrained:
    """The files of a model, named by its folder or by a hub id such as "owner/name".

    Each is fetched when it is first asked for, and then stays in the hub's cache. Only JSON and
    safetensors are read, so no code from a model ever runs.
    """

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        if not self.could_be(name):
            raise ValueError(f"{name} is neither a folder nor a hub id such as owner/name")

    @staticmethod
    def could_be(name: str | Path) -> bool:
        return Path(name).is_dir() or bool(_HUB_ID.fullmatch(str(name)))

    def path(self, file: str) -> Path:
        if not Path(self.name).is_dir():
            return self._fetch(file)
        if not Path(self.name, file).is_file():
            raise ValueError(f"the folder {self.name} has no {file}")
        return Path(self.name, file)

    def json(self, file: str = "config.json") -> dict[str, Any]:
        path = self.path(file)
        try:
            values = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return values

    def weights(self, file: str = "model.safetensors") -> dict[str, Tensor]:
        return read_safetensors(self.path(file))[0]

    def _fetch(self, file: str) -> Path:
        hub = require("huggingface_hub", "hub", f"{self.name} is not a folder, and fetching it")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # its HTTP client's errors have no narrower base in common
            reason = " ".join(str(error).split())
            raise OSError(
                f"{self.name} is not a folder, and its {file} cannot be fetched from the Hugging "
                f"Face Hub: {reason}"
            ) from None
