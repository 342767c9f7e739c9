"""Where the bundles and data manifests are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel holds these folders inside the package; a checkout holds them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "bundles").is_dir() else _PACKAGE.parent

BUNDLES = _ROOT / "bundles"
MANIFESTS = _ROOT / "data_manifests"
DEMO_SCANS = _PACKAGE / "demo_scans"


def inference_config(folder: Path) -> Path | None:
    """Return the config that makes a folder a bundle, if it has one."""
    configs = (folder / "configs" / f"inference.{ending}" for ending in ("json", "yaml", "yml"))
    return next((path for path in configs if path.is_file()), None)
