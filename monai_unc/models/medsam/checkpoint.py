"""A ``transformers`` SAM from a hub-format folder, a hub name, or a ``.pth`` in the original key layout."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import SamConfig, SamModel

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files import read_json
from monai_unc.io.downloads import manifest
from monai_unc.models.weights import load_checkpoint, load_weights

#: The two names of one tied weight.
_POSITIONS = ("shared_image_embedding.positional_embedding", "prompt_encoder.shared_embedding.positional_embedding")


#: One weight's name in the original layout and in transformers'.
_ORIGINAL, _CONVERTED = "image_encoder.pos_embed", "vision_encoder.pos_embed"


_HEADS = r"(output_hypernetworks_mlps\.\d+|iou_prediction_head)\.layers"


#: Patterns in the original layout's names, and their replacements, which are applied in this order.
_RENAMES = {
    r"^image_encoder\.blocks": "vision_encoder.layers",
    r"^image_encoder": "vision_encoder",
    r"patch_embed\.proj": "patch_embed.projection",
    r"\.norm(\d|_final_attn)": r".layer_norm\1",
    r"point_embeddings": "point_embed",
    r"pe_layer\.positional_encoding_gaussian_matrix": "shared_embedding.positional_embedding",
    rf"{_HEADS}\.0": r"\1.proj_in",
    rf"{_HEADS}\.2": r"\1.proj_out",
    rf"{_HEADS}\.1": r"\1.layers.0",
    **{rf"neck\.{n}": f"neck.{name}" for n, name in enumerate(["conv1", "layer_norm1", "conv2", "layer_norm2"])},
    **{rf"output_upscaling\.{n}": f"upscale_{name}" for n, name in {0: "conv1", 1: "layer_norm", 3: "conv2"}.items()},
    **{
        rf"mask_downscaling\.{n}": f"mask_embed.{name}"
        for n, name in {0: "conv1", 1: "layer_norm1", 3: "conv2", 4: "layer_norm2", 6: "conv3"}.items()
    },
}


def locate(checkpoint: str | Path) -> Path:
    """Return the path of a checkpoint: a local file or folder as it is, or ``owner/name`` from huggingface.co."""
    if Path(checkpoint).exists():
        return Path(checkpoint)
    if not re.fullmatch(r"[\w-]+/[\w.-]+", str(checkpoint)) or Path(checkpoint).suffix in (".pth", ".pt"):
        raise UncertaintyError(f"The checkpoint {checkpoint} does not exist.")
    try:
        folder = Path(snapshot_download(str(checkpoint), allow_patterns=["*.json", "model.safetensors"]))
        if not (folder / "model.safetensors").is_file():
            snapshot_download(str(checkpoint), allow_patterns=["pytorch_model.bin"])
    except Exception as error:  # the hub's client has many kinds
        raise UncertaintyError(f"{checkpoint} is not a folder here, nor on the hub ({first_line(error)}).") from None
    return folder


def official_preprocessing(path: Path) -> str:
    """Return the preprocessing, ``medsam`` or ``sam``, of a publisher's own checkpoint, and refuse any other.

    The format says nothing, as SAM and two MedSAMs share both. Nor does ``preprocessor_config.json``: transformers
    writes SAM's values into it by default, whatever the weights were trained with.
    """
    official = manifest("medsam_weights").files[0].checksum
    if path.is_file() and official and official.matches(path):
        return "medsam"
    if re.search(r"(^|/|models--)facebook(/|--)sam-vit-(base|large|huge)(/snapshots/\w+)?$", path.as_posix()):
        return "sam"
    raise UncertaintyError(
        f"{path} does not show how its images were prepared; set `preprocess` to medsam (stretched to 1024 x 1024 "
        "and scaled to 0..1) or sam (padded, with ImageNet's mean and deviation)."
    )


def load_sam(path: Path) -> SamModel:
    """Build the SAM of a hub-format folder or a ``.pth`` file on the CPU, with its weights."""
    if path.is_dir():
        config = SamConfig.from_dict(read_json(path / "config.json"))
        state = _sam_state(path, _hub_state(path))
    else:
        state = _sam_state(path, load_checkpoint(path))
        is_original = _ORIGINAL in state
        state = _with_transformers_names(state) if is_original else state
        config = _config_of(state, is_original)
    shared = next((state[name] for name in _POSITIONS if name in state), None)  # tied, so often stored once
    config._attn_implementation = "sdpa"  # a stored name could make transformers fetch and run a kernel
    with torch.device("meta"):
        model = SamModel(config)
    model.to_empty(device="cpu")
    load_weights(model, state | dict.fromkeys(_POSITIONS, shared), path)
    return model


def _hub_state(folder: Path) -> dict[str, Any]:
    """Read the state dict of a hub-format folder, from safetensors if it has them."""
    if not (folder / "model.safetensors").is_file():
        return load_checkpoint(folder / "pytorch_model.bin")
    try:
        return load_file(folder / "model.safetensors")
    except Exception as error:
        raise UncertaintyError(f"{folder / 'model.safetensors'} is damaged ({first_line(error)}).") from None


def _sam_state(path: Path, checkpoint: Any) -> dict[str, Any]:
    """Find SAM's weights among whatever a training script saved with them. MedSAM's own puts them under ``model``."""
    states = dict(_sam_states(checkpoint, ""))
    if not states:
        raise UncertaintyError(f"{path} is not a SAM or MedSAM checkpoint with a ViT encoder.")
    if "model" in states:
        return states["model"]
    if len(states) > 1:
        raise UncertaintyError(f"{path} holds several models ({', '.join(states)}); save the one to use by itself.")
    return next(iter(states.values()))


def _sam_states(content: Any, place: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each SAM state dict in a checkpoint, after its place in the file.

    The names lose what DDP, ``torch.compile`` or a wrapper added to them.
    """
    if not isinstance(content, Mapping):
        return
    state = {re.sub(r"\b(module|_orig_mod)\.", "", str(name)): value for name, value in content.items()}
    for name, value in state.items():
        if name.endswith((_ORIGINAL, _CONVERTED)):
            prefix = name.removesuffix(_ORIGINAL).removesuffix(_CONVERTED)
            yield f"{place}.{prefix}".strip("."), {key.removeprefix(prefix): tensor for key, tensor in state.items()}
        else:
            yield from _sam_states(value, f"{place}.{name}")


def _with_transformers_names(state: Mapping[str, Any]) -> dict[str, Any]:
    """Give the original layout's weights their names in transformers."""
    renamed = {}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def _config_of(state: Mapping[str, Any], is_original: bool) -> SamConfig:
    """Derive the config, which a ``.pth`` lacks, from the shapes of the encoder's tensors."""
    _, tokens, _, width = state[_CONVERTED].shape
    positions = {
        int(match[1]): tensor.shape
        for name, tensor in state.items()
        if (match := re.fullmatch(r"vision_encoder\.layers\.(\d+)\.attn\.rel_pos_h", name))
    }
    vision = {
        "hidden_size": width,
        "mlp_dim": 4 * width,
        "image_size": 16 * tokens,
        "num_hidden_layers": len(positions),
        "num_attention_heads": width // positions[0][1],
        "global_attn_indexes": sorted(layer for layer, shape in positions.items() if shape[0] == 2 * tokens - 1),
    }
    # The original decoder's layer norms have torch's default epsilon, where transformers takes 1e-6.
    return SamConfig(
        vision_config=vision,
        prompt_encoder_config={"image_size": 16 * tokens},
        mask_decoder_config={"layer_norm_eps": 1e-5 if is_original else 1e-6},
    )
