"""Tiny backbones in folders, pictures for them, and their features as transformers itself gives them."""

import json

import numpy as np
import torch
from PIL import Image

from fedge import Fleet, parse_job
from fedge_coordinator.programs.freezing import freeze
from fedge_core.backbone import weights_of
from fedge_core.runtime import open_session

CLASSES = ["across", "down", "plain"]
MEAN, STD = [0.3, 0.5, 0.7], [0.2, 0.3, 0.4]
# Each has layers that are large enough to be quantized, and this one's weights take two parts.
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
DINO = VIT | {"model_type": "dinov2", "mlp_ratio": 300}
RESNET = {"model_type": "resnet", "layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8, 48], "depths": [1, 1]}


def write_backbone(folder, config=DINO, seed=0):
    """Its weights are drawn so that every layer matters."""
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(seed)
    model = AutoModel.from_config(AutoConfig.for_model(**config))
    for name, value in model.state_dict().items():
        if value.ndim > 1:
            value.normal_(0, value[0].numel() ** -0.5)
        elif value.is_floating_point():
            value.uniform_(*((-0.1, 0.1) if name.endswith(("bias", "mean")) else (0.8, 1.2)))
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def write_pictures(folder, seed, count=14):
    """Noisy stripes, whose direction is their class."""
    random, stripes = np.random.default_rng(seed), 70 * np.cos(np.pi * np.arange(24) / 2)
    for name, pattern in zip(CLASSES, (stripes[:, None, None], stripes[:, None], 0), strict=True):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            values = 128 + pattern + random.normal(0, 25, (24, 24, 3))
            Image.fromarray(values.clip(0, 255).astype(np.uint8)).save(folder / name / f"{seed}-{number}.png")


def write_fleet(folder):
    for seed, name in enumerate(["d0", "d1", "unseen"]):
        write_pictures(folder / name, seed)
    return folder


def job(backbone, **sections):
    table = {
        "name": "stripes",
        "data": {"kind": "images", "shape": [3, 24, 24], "classes": CLASSES},
        "model": {"backbone": str(backbone)},
        "training": {"batch_size": 8},
        "evaluation": {"holdout": ["unseen"]},
        "export": {"calibrate": False},
    }
    return parse_job(table | {name: table.get(name, {}) | value for name, value in sections.items()})


def features(folder, pixels):
    from transformers import AutoModel

    model, x = AutoModel.from_pretrained(folder).eval(), torch.tensor(pixels) / 255
    x = (x - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    kind = model.config.model_type
    with torch.no_grad():
        found = model(x, **({"interpolate_pos_encoding": True} if kind in ("vit", "deit") else {}))
    if (tokens := found.last_hidden_state).ndim == 4:
        return found.pooler_output.flatten(1).numpy()
    patches = (x.shape[2] // model.config.patch_size) * (x.shape[3] // model.config.patch_size)
    return torch.cat([tokens[:, 0], tokens[:, -patches:].mean(1)], 1).numpy()


def fleet(folder, tiny):
    """A new fleet that shares what earlier tests have compiled."""
    folder.mkdir()
    (folder / "graphs").symlink_to(tiny / "graphs")
    return Fleet(folder)


def frozen(the_job, cache):
    """The job's backbone, and its parts by their hashes."""
    _, backbone, cut = freeze(the_job, cache)
    return backbone, dict(zip(backbone.parts, cut.parts, strict=True))


def on_board(backbone, parts, pixels):
    session, weights = open_session(backbone.graph), weights_of(backbone, parts.get)
    return np.concatenate([session.run(None, {"x": image[None]} | weights)[0] for image in pixels])
