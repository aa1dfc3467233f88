"""Builds a backbone with transformers' own classes, and never with code that a model brings or names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from typing import Any

import torch
from torch import Tensor, nn

from fedge_core.errors import FedgeError, first_line, listed
from fedge_learning.backbones.files import CONFIG, PREPROCESSING, WEIGHTS, Files, require_libraries

# Keys of a configuration that are about a head, or that could have code fetched.
DROPPED = re.compile(r"_.*|.*implementation.*|auto_map|id2label|label2id|architectures|.*dtype|transformers_.*")
SAFELY: dict[str, Any] = {"attn_implementation": "eager", "trust_remote_code": False, "dtype": torch.float32}

# timm's own package needs torchvision. Its plain ResNets are transformers', under other names.
TIMM_DEPTHS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
TIMM_NAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    **{rf"^layer{n + 1}": f"encoder.stages.{n}.layers" for n in range(4)},
    **{rf"\.conv{n + 1}": f".layer.{n}.convolution" for n in range(3)},
    **{rf"\.bn{n + 1}": f".layer.{n}.normalization" for n in range(3)},
}


def config_of(files: Files) -> dict[str, Any]:
    config = files.settings(CONFIG)
    if files.family() != "timm":
        return {key: value for key, value in config.items() if not DROPPED.fullmatch(key)}
    depth = int(config["architecture"].removeprefix("resnet"))
    kind, width = ("basic", 64) if depth < 50 else ("bottleneck", 256)
    widths = [width << stage for stage in range(4)]
    return {"model_type": "resnet", "layer_type": kind, "depths": TIMM_DEPTHS[depth], "hidden_sizes": widths}


def preprocessing(files: Files) -> tuple[Tensor, Tensor]:
    """What to take from pixels of 0 to 255, and then divide them by, for each channel."""
    timm = files.family() == "timm"
    given = files.settings(CONFIG)["pretrained_cfg"] if timm else files.settings(PREPROCESSING)
    try:
        keys = ("mean", "std") if timm else ("image_mean", "image_std")
        values = (given[key] for key in keys) if given.get("do_normalize", True) else (0, 1)
        mean, std = (torch.tensor(value, dtype=torch.float32).reshape(-1, 1, 1) for value in values)
        if given.get("include_top"):  # EfficientNet's divides by the deviation twice
            std = std * std
        scale = float(given.get("rescale_factor", 1 / 255)) if given.get("do_rescale", True) else 1.0
        return (mean + bool(given.get("rescale_offset"))) / scale, std / scale
    except (KeyError, TypeError, ValueError, AttributeError):
        raise files.error("does not state the mean and deviation of its input") from None


def untrained(config: dict[str, Any]) -> nn.Module:
    require_libraries()
    from transformers import AutoConfig, AutoModel

    model: nn.Module = AutoModel.from_config(AutoConfig.for_model(**config), **SAFELY)
    return model.eval()


def pretrained(files: Files) -> nn.Module:
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModel

    with _blamed_on(files):
        config = config_of(files)
        if files.family() == "timm":
            model, weights = untrained(config), load_file(files.folder / WEIGHTS)
            for old, new in TIMM_NAMES.items():
                weights = {re.sub(old, new, name): value for name, value in weights.items()}
            missing = model.load_state_dict(weights, strict=False).missing_keys
        else:
            model, report = AutoModel.from_pretrained(
                files.folder,
                config=AutoConfig.for_model(**config),
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **SAFELY,
            )
            missing = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    # A classifier's checkpoint has no weights for the pooling layer, which is not used.
    if missing := sorted(name for name in missing if not name.startswith("pooler.")):
        raise files.error(f"has weights that do not fit its {CONFIG}: {listed(missing)}")
    if not all(value.isfinite().all() for value in model.state_dict().values()):
        raise files.error("has weights that are NaN or infinite")
    return model.eval()


@contextmanager
def _blamed_on(files: Files) -> Iterator[None]:
    """transformers' reports and progress bars are held back meanwhile."""
    from safetensors import SafetensorError
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except FedgeError:
        raise
    except SafetensorError as error:
        raise files.error(f"has a damaged {WEIGHTS} ({error}); a Git clone needs `git lfs pull`") from None
    except Exception as error:
        raise files.error(f"cannot be loaded: {first_line(error)}") from None
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
