"""The ids that tie a decision to the voxels that its reader saw.

The id of a model's mask holds a hash of its case's name and one of its voxels. A correction's id is that, a hyphen and
the hash of its own voxels. Each such part begins with ``v``, so Excel keeps an id as text. An id whose last part does
not is about voxels that nobody knows: their file could not be read, or was gone before they were hashed.
"""

from monai_unc.files import hash_json

_DIGITS = 12


def mask_id_of(case: str, mask_sha256: str) -> str:
    return f"v{hash_json(case)[:4]}{mask_sha256[:_DIGITS]}"


def corrected_mask_id(mask_id: str, mask_sha256: str) -> str:
    """Return the id of a correction with these voxels, given the id of the model's mask."""
    return f"{mask_id}-v{mask_sha256[:_DIGITS]}"


def models_mask_id(mask_id: str) -> str:
    """Return the id of the model's mask, given that id or the id of a correction of it."""
    return mask_id.partition("-")[0]


def names_its_voxels(mask_id: str) -> bool:
    return mask_id.rpartition("-")[2].startswith("v")


def voxels_of(mask_id: str) -> str:
    """Return the part of an id that all masks with the same voxels share."""
    return mask_id[-_DIGITS:] if names_its_voxels(mask_id) else mask_id
