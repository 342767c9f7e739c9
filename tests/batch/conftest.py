import pytest

from tests.models.hosts import QUICK, host, step
from tests.support import save, smooth_noise


@pytest.fixture
def scans(tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / "scans" / f"{name}.nii.gz", smooth_noise((12, 10, 8), seed))
    return tmp_path / "scans"


@pytest.fixture
def out(scans):
    return scans / "out"


@pytest.fixture
def run(cli, tmp_path, scans, out):
    """Runs a tiny model on ``scans``, into a folder inside it."""
    bundle = host(tmp_path / "host", [step("Spacingd", pixdim=[1, 1, 1])])
    return lambda *options, code=0, source=scans, out=out: cli(
        "run", bundle, source, "-o", out, *QUICK, *options, code=code
    )
