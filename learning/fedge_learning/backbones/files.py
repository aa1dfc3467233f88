"""A backbone's files, from a folder or the Hugging Face hub: its settings, and its weights as safetensors."""

import re
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from fedge_core.errors import JobError, first_line, listed
from fedge_core.job.model import Model

CONFIG, PREPROCESSING, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"

TRANSFORMERS = "dinov2", "dinov2_with_registers", "vit", "deit"
CONVOLUTIONAL = "resnet", "convnext", "convnextv2", "regnet", "mobilenet_v1", "mobilenet_v2", "efficientnet"
TIMM_RESNET = re.compile(r"resnet(18|34|50|101|152)")
UNFREEZABLE = *TRANSFORMERS, "resnet"


@dataclass(frozen=True)
class Files:
    name: str  # as the job gives it
    folder: Path

    def settings(self, file: str) -> dict[str, Any]:
        try:
            return json.decode((self.folder / file).read_text("utf-8-sig"), type=dict[str, Any])
        except FileNotFoundError:
            raise self.error(f"has no {file}") from None
        except (OSError, ValueError, DecodeError) as error:
            raise self.error(f"has a {file} that cannot be read: {error}") from None

    def family(self) -> str:
        """As transformers names it, or "timm"."""
        config = self.settings(CONFIG)
        kind = str(config.get("model_type") or config.get("architecture"))
        if "pretrained_cfg" in config and TIMM_RESNET.fullmatch(str(config.get("architecture"))):
            return "timm"
        if kind not in (known := (*TRANSFORMERS, *CONVOLUTIONAL)):
            raise self.error(
                f"is a \"{kind}\" model; fedge takes transformers' {listed(known, 20)}, and timm's plain ResNets"
            )
        if "quantization_config" in config:
            raise self.error("is quantized already; name the model that it was made from")
        return kind

    def digest(self) -> bytes:
        digest = sha256()
        for path in filter(Path.is_file, (self.folder / file for file in (CONFIG, PREPROCESSING, WEIGHTS))):
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        return digest.digest()

    def error(self, cause: str) -> JobError:
        return JobError(f"model.backbone: {self.name} {cause}")


def backbone_files(model: Model) -> Files:
    assert model.backbone
    require_libraries()
    folder = model.backbone_folder
    files = Files(model.backbone, folder) if folder else _fetched(model.backbone)
    if not files.folder.is_dir():
        raise files.error('is neither a folder nor a Hugging Face name such as "facebook/dinov2-small"')
    files.family()
    if not (files.folder / WEIGHTS).is_file():
        raise files.error(f"has no {WEIGHTS}; fedge reads no other kind of weights, as they can hold code")
    return files


def require_libraries() -> None:
    """Also turns the hub's telemetry off, before anything can ask for it."""
    if not find_spec("transformers"):
        raise JobError('model.backbone needs transformers; in fedge\'s source folder, run: pip install ".[backbones]"')
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True


@lru_cache
def _fetched(name: str) -> Files:
    """The weights are fetched only if the settings are of a model that can be used, and from the same commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    repository, _, revision = name.partition("@")
    try:
        files = Files(name, Path(hf_hub_download(repository, CONFIG, revision=revision or None)).parent)
        wanted = [WEIGHTS] if files.family() == "timm" else [PREPROCESSING, WEIGHTS]
        for file in wanted:
            try:
                hf_hub_download(repository, file, revision=files.folder.name)
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the hub has not said that there is none
                    raise
    except (HfHubHTTPError, EntryNotFoundError, OSError, ValueError) as error:
        cause = first_line(error.__cause__ or error)
        raise JobError(
            f"model.backbone: there is no folder {name}, and Hugging Face does not give such a model ({cause}); "
            "check the name and the connection, and for a gated model set HF_TOKEN"
        ) from None
    return files
