"""Starting weights from a file: reads them without running any code, and names whatever does not fit the model."""

from collections.abc import Mapping
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from fedge_core.errors import JobError, listed
from fedge_learning.network import MODEL, Named, Network

WRAPPERS = ("state_dict", "model_state_dict", "model")  # where training scripts put the weights in a checkpoint
PREFIXES = ("", "module.", "_orig_mod.", "model.")  # what DataParallel, torch.compile and Lightning put before names


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        found = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except UnpicklingError:
        raise JobError(
            f"model.weights: {path} is not a checkpoint of tensors alone, and fedge runs no code from one; "
            "save it with torch.save(model.state_dict(), FILE) or as .safetensors"
        ) from None
    except (SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError):
        raise JobError(f"model.weights: {path} is damaged, or is neither safetensors nor a torch checkpoint") from None
    if isinstance(found, Mapping):
        found = next((found[key] for key in WRAPPERS if isinstance(found.get(key), Mapping)), found)
    if not isinstance(found, Mapping):
        raise JobError(f"model.weights: {path} holds a {type(found).__name__}, not a dictionary of tensors")
    return {str(name): value for name, value in found.items() if isinstance(value, Tensor)}


def matching(network: Network, weights: Named) -> tuple[dict[str, Tensor], list[str]]:
    """The model's tensors that `weights` supplies, and a note for each kind of mismatch."""
    held = network.module.state_dict(keep_vars=True)
    prefix = max(PREFIXES, key=lambda prefix: sum(prefix + name in weights for name in held))
    given = {name.removeprefix(prefix): value for name, value in weights.items()}
    # A tied tensor may be saved under any of its names, and is known to us by its first.
    first = {id(value): name for name, value in reversed(held.items())}

    found, misfits = {}, {}
    for name, value in given.items():
        if name in held and value.shape != held[name].shape:
            misfits[name] = f"{name} (is {list(value.shape)}, needs {list(held[name].shape)})"
        elif name in held:
            if not torch.isfinite(value := value.to(held[name].dtype)).all():
                raise JobError(f"model.weights: {name} holds NaN or infinity")
            found[MODEL + first[id(held[name])]] = value.detach()
    absent = [name for name in reversed(first.values()) if MODEL + name not in found and name not in misfits]
    mismatches = {
        "have another shape, and start afresh": list(misfits.values()),
        "are not in the weights, and start afresh": absent,
        "are not in the model, and are ignored": [name for name in given if name not in held],
    }
    notes = [f"model.weights: these {fate}: {listed(names, 12)}" for fate, names in mismatches.items() if names]
    if not any(value.is_floating_point() for value in found.values()):
        raise JobError("model.weights: no tensor fits the model\n" + "\n".join(notes))
    return found, notes
