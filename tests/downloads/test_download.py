import hashlib
import io
import json
import tarfile
import zipfile

import pytest

from monai_unc.io import downloads


def left_in_cache():
    files = (path for path in downloads.cache_folder().rglob("*") if path.is_file())
    return [path.name for path in files if path.suffix not in (".lock", ".stamp")]


def test_every_manifest_is_listed_and_names_its_sources(cli):
    listing = cli("download")
    assert len(downloads.manifest_names()) == 9
    for name in downloads.manifest_names():
        entry = downloads.manifest(name)
        assert name in listing
        assert entry.licence and entry.credit and entry.labels
        assert all(source.name in source.url for source in entry.files)


def test_a_decathlon_archive_is_verified_unpacked_and_cached(cli, mirror, monkeypatch, tmp_path):
    with tarfile.open(mirror / "Task05_Prostate.tar", "w") as archive:
        member = tarfile.TarInfo("Task05_Prostate/dataset.json")
        member.size = 2
        archive.addfile(member, io.BytesIO(b"{}"))
    assert "does not have the published sha256" in cli("download", "msd_prostate", code=2)
    assert left_in_cache() == []

    entry = json.loads((downloads.MANIFESTS / "msd_prostate.json").read_text())
    entry["files"][0]["checksum"]["value"] = hashlib.sha256((mirror / "Task05_Prostate.tar").read_bytes()).hexdigest()
    (tmp_path / "msd_prostate.json").write_text(json.dumps(entry))
    monkeypatch.setattr(downloads, "MANIFESTS", tmp_path)
    assert "100%" in cli("download", "msd_prostate")
    (mirror / "Task05_Prostate.tar").unlink()
    assert str(downloads.cache_folder() / "msd_prostate") in cli("download", "msd_prostate")
    assert (downloads.cache_folder() / "msd_prostate" / "Task05_Prostate" / "dataset.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("fault", "message"), [("absent", "404"), ("cut", "cannot be unpacked"), ("path", "Unsafe path")]
)
def test_a_bad_download_leaves_nothing(cli, mirror, tmp_path, fault, message):
    path = mirror / "Task003_Liver.zip"
    if fault != "absent":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("3d_fullres/plans.pkl", "x")
            archive.writestr("../../outside.txt" if fault == "path" else "more", "x")
    if fault == "cut":
        path.write_bytes(path.read_bytes()[:100])
    assert message in cli("download", "msd_liver_weights", code=2)
    assert left_in_cache() == []
    assert not list(tmp_path.rglob("outside.txt"))
