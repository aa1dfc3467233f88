"""Finding, loading and cutting pretrained models."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import pretrained
from fedge import load_job
from fedge_coordinator.programs.freezing import freeze
from fedge_coordinator.programs.preparation import prepare
from fedge_core.errors import JobError
from fedge_core.job.model import Model
from fedge_learning.backbones import halves, loading
from fedge_learning.backbones.files import backbone_files

DEIT = pretrained.VIT | {"model_type": "deit", "intermediate_size": 600}
REGISTERS = pretrained.VIT | {"model_type": "dinov2_with_registers"}
CONVNEXT = {"model_type": "convnext", "num_stages": 2, "hidden_sizes": [8, 72], "depths": [1, 1]}


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (2, *shape)).astype(np.float32)


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("config", "shape"), [(DEIT, (3, 40, 24)), (CONVNEXT, (1, 32, 32))], ids=["deit", "grey"])
def test_a_board_gets_the_features_that_transformers_gives_but_for_rounding(tmp_path, config, shape):
    folder, x = pretrained.write_backbone(tmp_path / "model", config), pixels(*shape)
    backbone, parts = pretrained.frozen(pretrained.job(folder, data={"shape": shape}), tmp_path)
    assert 1e-4 < gap(pretrained.on_board(backbone, parts, x), pretrained.features(folder, x)) < 0.02


@pytest.mark.parametrize(("config", "count"), [(DEIT, 1), (REGISTERS, 2), (pretrained.RESNET, 1)])
@torch.no_grad()
def test_the_two_halves_make_up_the_whole_backbone(tmp_path, config, count):
    folder, x = pretrained.write_backbone(tmp_path, config), pixels(3, 24, 24)
    files = backbone_files(Model(backbone=str(folder)))
    model = loading.pretrained(files)
    last = halves.last_blocks(3, loading.config_of(files), count)
    last.load_state_dict(halves.LastBlocks(model, count, 3).state_dict())
    last.head = torch.nn.Identity()
    found = last.train()(halves.Frozen(model, *loading.preprocessing(files), pools=False)(torch.tensor(x)))
    assert gap(found.numpy(), pretrained.features(folder, x)) < 1e-5


def test_timms_resnet_from_the_hub_is_the_network_of_its_paper(tmp_path):
    job = pretrained.job("timm/resnet18.a1_in1k", data={"shape": [3, 64, 64]})
    weights = load_file(backbone_files(job.model).folder / "model.safetensors")

    def layer(x, conv, norm, stride=1):
        x = F.conv2d(x, kernel := weights[f"{conv}.weight"], None, stride, kernel.shape[-1] // 2)
        return F.batch_norm(x, *(weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")))

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    x = F.max_pool2d(layer((torch.tensor(pixels(3, 64, 64)) / 255 - mean) / std, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halving = f"{block}.downsample.0.weight" in weights
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halving).relu()
        x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halving else x
        x = (x + layer(y, f"{block}.conv2", f"{block}.bn2")).relu()

    backbone, parts = pretrained.frozen(job, tmp_path)
    assert gap(pretrained.on_board(backbone, parts, pixels(3, 64, 64)), x.mean((2, 3)).numpy()) < 0.15
    assert sum(map(len, parts.values())) < 11.2e6  # a byte for each of its weights


def rewritten(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def spoilt(folder, value):
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"layernorm.weight": value}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "neither a folder nor a Hugging Face name"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "damaged model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "config.json that cannot be read"),
        (lambda f: (f / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda f: (f / "preprocessor_config.json").write_text("{}"), "mean and deviation"),
        (lambda f: rewritten(f / "config.json", model_type="bert"), 'is a "bert" model'),
        (lambda f: rewritten(f / "config.json", num_hidden_layers=3), "do not fit its config.json"),
        (lambda f: rewritten(f / "config.json", hidden_size="wide"), "cannot be loaded"),
        (lambda f: spoilt(f, torch.ones(5)), "do not fit its config.json: layernorm.weight"),
        (lambda f: spoilt(f, torch.full((32,), torch.nan)), "NaN"),
    ],
)
def test_a_folder_that_is_no_usable_model_is_refused_with_the_cause(tmp_path, tiny, spoil, cause):
    spoil(folder := shutil.copytree(tiny / "dino", tmp_path / "model"))
    with pytest.raises(JobError, match=f"^model.backbone: .*{cause}"):
        freeze(pretrained.job(folder), tmp_path)


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"data": {"kind": "arrays"}}, "takes images"),
        ({"data": {"shape": [3, 4, 4]}}, r"cannot take images of data.shape \[3, 4, 4\]"),
        ({"model": {"unfreeze": 3}}, "has only 2 blocks"),
        ({"model": {"unfreeze": 1, "name": "mlp"}}, "cannot go with model.name"),
        ({"model": {"name": "cnn2d"}}, "the head of a backbone"),
        ({"training": {"method": "feddg"}}, '"feddg".*model.backbone'),
    ],
)
def test_a_job_that_cannot_go_with_a_backbone_is_refused(tiny, sections, cause):
    with pytest.raises(JobError, match=cause):
        prepare(pretrained.job(tiny / "dino", **sections), None, tiny / "graphs")


def test_code_that_a_model_brings_is_not_run(tmp_path, tiny):
    folder = shutil.copytree(tiny / "dino", tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    rewritten(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert type(loading.pretrained(backbone_files(Model(backbone=str(folder))))).__name__ == "Dinov2Model"
    assert not (tmp_path / "ran").exists()


def test_a_folder_beside_the_job_comes_before_the_hubs_model_of_that_name(tmp_path):
    (path := tmp_path / "job.toml").write_text(
        '[data]\nkind = "images"\nshape = [3, 8, 8]\nclasses = [0, 1]\n[model]\nbackbone = "models/dino"'
    )
    assert load_job(path).model.backbone_folder is None
    (tmp_path / "models/dino").mkdir(parents=True)
    assert load_job(path).model.backbone_folder == tmp_path / "models/dino"


def test_the_hubs_client_is_loaded_only_for_a_backbone_and_then_tells_nothing_of_the_machine():
    script = """
import sys, fedge_coordinator.submission, fedge_learning.backbones.files as files
assert "huggingface_hub" not in sys.modules
files.require_libraries()
from huggingface_hub.utils import build_hf_headers
print(build_hf_headers(token=False)["user-agent"])
"""
    agent = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert [part.split("/")[0].strip() for part in agent.split(";")][1:3] == ["hf_hub", "python"]
    assert "torch" not in agent
