"""Reading exported objects with other people's tools: dciodvfy and dcmqi."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.support import record


def program(name):
    path = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]))
    if path is None and not os.environ.get("CI"):
        pytest.skip(f"needs {name}")
    return path


def objects(out, case):
    return {path.stem: path for path in (out / case / "dicom").glob("*.dcm")}


def headers(out, case):
    return {name: pydicom.dcmread(path, stop_before_pixels=True) for name, path in objects(out, case).items()}


def uids(out, case):
    return {name: header.SOPInstanceUID for name, header in headers(out, case).items()}


def report_items(node):
    for item in node.get("ContentSequence", []):
        yield item.ConceptNameCodeSequence[0].CodeMeaning, item
        yield from report_items(item)


def errors_in(paths):
    printed = [subprocess.run([program("dciodvfy"), path], capture_output=True).stderr for path in paths]
    return {line for text in printed for line in text.decode(errors="replace").splitlines() if "Error" in line}


def dcmqi(tool, path, *options):
    """Convert an object, and return its images and its description."""
    with tempfile.TemporaryDirectory() as folder:
        meta = Path(folder, "meta.json")
        output = ["--outputMetadata", meta] if tool == "tid1500reader" else ["--outputDirectory", folder]
        subprocess.run([program(tool), "--inputDICOM", path, *output, *options], capture_output=True, check=True)
        return [sitk.ReadImage(image) for image in sorted(Path(folder).glob("*.nrrd"))], json.loads(meta.read_text())


def on_grid_of(nifti, image):
    """Put an ITK image's voxels where they lie in a NIfTI file, whose voxels they must hit."""
    to_lps = nib.affines.from_matvec(np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin())
    values = sitk.GetArrayFromImage(image).T
    to_nifti = np.linalg.inv(nifti.affine) @ np.diag([-1, -1, 1, 1]) @ to_lps
    indices = nib.affines.apply_affine(to_nifti, np.argwhere(values))
    assert np.abs(indices - indices.round()).max(initial=0) < 0.02 and indices.round().min(initial=0) >= 0
    placed = np.zeros(nifti.shape, values.dtype)
    placed[*indices.round().astype(int).T] = values[values != 0]
    return placed


def as_slicer_loads(out, case):
    """Give each segment's name, voxels and table row, by the steps that QuantitativeReporting takes after dcmqi."""
    mask, found = nib.load(out / case / f"{case}_seg.nii.gz"), objects(out, case)
    layers, meta = dcmqi("segimage2itkimage", found["seg"], "--mergeSegments")
    groups = dcmqi("tid1500reader", found["report"])[1]["Measurements"]
    segments = []
    for layer, attributes in zip(layers, meta["segmentAttributes"], strict=True):
        labels = on_grid_of(mask, layer)
        for place, label in enumerate(np.unique(labels[labels > 0])):
            segments.append((attributes[place], labels == label, np.prod(layer.GetSpacing()) / 1000))
    columns = [item["quantity"]["CodeMeaning"] for item in groups[0]["measurementItems"]]
    loaded = {}
    for (attributes, voxels, voxel_ml), group in zip(segments, groups, strict=True):
        assert group["TrackingIdentifier"] == attributes["SegmentLabel"]
        assert group["ReferencedSegment"] == attributes["labelID"]
        row = dict(zip(columns, (float(item["value"]) for item in group["measurementItems"]), strict=True))
        assert row["Volume"] == pytest.approx(voxels.sum() * voxel_ml, rel=1e-4)
        loaded[attributes["SegmentLabel"]] = voxels, row
    return loaded


def assert_dcmqi_reads_back(out, case):
    """The Segmentation, each map and the report hold what the case's NIfTI and JSON files do."""
    mask = nib.load(out / case / f"{case}_seg.nii.gz").get_fdata()
    filled = {name: found for name, found in record(out, case)["classes"].items() if found["voxels"]}
    loaded = as_slicer_loads(out, case)
    assert list(loaded) == list(filled) != []
    for name, (voxels, row) in loaded.items():
        assert np.array_equal(voxels, np.isin(mask, filled[name]["labels"]))
        assert [row["Volume"], row["FIU-OD"]] == pytest.approx(
            [filled[name][key] for key in ("volume_ml", "fiu_od")], 1e-5
        )
    for name in {"uncertainty", "calibrated_error"} & set(objects(out, case)):
        nifti = nib.load(out / case / f"{case}_{name}.nii.gz")
        (image,), meta = dcmqi("paramap2itkimage", objects(out, case)[name])
        np.testing.assert_allclose(on_grid_of(nifti, image), nifti.get_fdata(), atol=1e-7)
        assert meta["QuantityValueCode"]["CodeValue"] == name[:16] and nifti.get_fdata().any()
