"""Seeded series with the headers that anonymisers, reformats and old systems leave."""

import warnings

import numpy as np
import pydicom
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import EnhancedMRImageStorage
from scipy.spatial.transform import Rotation

from tests.dicom_series import AXIAL, ball_frames, write_series

#: For each field, what a file may hold and what an object should then hold. None stands for an absent field.
SPOILT = {
    "PatientSex": [("U", ""), ("male", "M"), ("0000", ""), (None, ""), ("F", "F")],
    "PatientBirthDate": [
        ("00000000", ""),
        ("1954.03.17", "19540317"),
        ("19540231", ""),
        ("03/04/1954", ""),
        (None, ""),
    ],
    "StudyDate": [("2026-02-14", "20260214"), ("ANONYMIZED", ""), ("00010101", ""), (None, "")],
    "StudyTime": [("12:00:00", "120000"), ("9:05", "0905"), ("246199", ""), ("101112.12345678", "101112.123456")],
    "PatientAge": [("0Y", "000Y"), ("63", None), ("90+", None), ("063Y", "063Y")],
    "PatientWeight": [("REMOVED", None), ("70,5", None), ("0", None), ("70.50000000000000001", 70.5)],
    "PatientName": [("A^B^C^D^E^F", "A^B^C^D^E"), ("Doe\\Jo", "Doe Jo"), ("x" * 70, "x" * 64), (None, "")],
    "AccessionNumber": [("1234567890123456789", ""), ("A\t1", "A 1"), (None, "")],
    "StudyID": [("ANONYMOUS STUDY ID", ""), (None, ""), ("7", "7")],
    "StudyDescription": [("y" * 80, "y" * 64), ("Head\r\nNeck", "Head  Neck"), ("", None)],
    "ReferringPhysicianName": [("a=b=c=d", "a=b=c"), (None, "")],
    "PatientIdentityRemoved": [("YES", "YES"), ("true", None)],
}
#: Fields that no object should be the worse for.
_IGNORED = {
    "SliceThickness": [None, "", "0", "7.5", "-2"],
    "SpacingBetweenSlices": ["5.0", "0.625", "-2", "0", "", None],
    "Laterality": ["L", "B", "", None],
    "LossyImageCompression": ["", "0", "01", "NO"],
    "Manufacturer": ["z" * 70, "", None],
    "ClinicalTrialSponsorName": ["", None],
    "PatientSpeciesDescription": ["", None],
}


def _put(image, keyword, text):
    """Store text as it is, which pydicom would refuse to do for an invalid value."""
    image.pop(keyword, None)
    if text is not None:
        tag, value = Tag(keyword), text.encode() + b" " * (len(text) % 2)
        image[tag] = RawDataElement(tag, pydicom.datadict.dictionary_VR(tag), len(value), value, 0, False, True)


def write_spoilt_series(folder, seed):
    """Write a series in a random plane. Return the fields that its objects should have.

    Any six seeds in a row use every spoilt value.
    """
    rng = np.random.default_rng(seed)
    directions = Rotation.random(rng=rng).apply(AXIAL)
    paths = write_series(
        folder,
        ball_frames(seed, (rng.integers(6, 10), *rng.integers(11, 20, 2))),
        directions=directions,
        step=rng.choice([-1, 1]) * rng.uniform(0.5, 5) * np.cross(*directions),
        spacing=rng.uniform(0.4, 2, 2).round(4).tolist(),
        Modality=str(rng.choice(["CT", "MR"])),
        MRAcquisitionType=str(rng.choice(["2D", "3D"])),
    )
    chosen = {keyword: pairs[seed % len(pairs)] for keyword, pairs in SPOILT.items()}
    stored = {keyword: pair[0] for keyword, pair in chosen.items()}
    stored |= {keyword: texts[seed % len(texts)] for keyword, texts in _IGNORED.items()}
    for path in paths:
        image = pydicom.dcmread(path)
        cosines = directions.ravel() + rng.uniform(-1e-5, 1e-5, 6)
        image.ImageOrientationPatient = cosines.round(3 + seed % 4).tolist()
        if seed % 4 == 3:
            image.FrameOfReferenceUID = pydicom.uid.generate_uid(entropy_srcs=[path.name])
        for keyword, text in stored.items():
            _put(image, keyword, text)
        with warnings.catch_warnings(action="ignore"):
            image.save_as(path)
    return {keyword: pair[1] for keyword, pair in chosen.items()}


def _group(**fields):
    item = pydicom.Dataset()
    item.update(fields)
    return [item]


def write_enhanced_series(folder, frames_per_file):
    """Write a series as multi-frame files whose frames are in no order, and each state their own geometry."""
    paths = write_series(folder)
    images = [pydicom.dcmread(path) for path in np.random.default_rng(0).permutation(paths)]
    for path in paths:
        path.unlink()
    for start in range(0, len(images), frames_per_file):
        members = images[start : start + frames_per_file]
        whole = members[0]
        whole.PerFrameFunctionalGroupsSequence = [
            _group(
                PlanePositionSequence=_group(ImagePositionPatient=image.ImagePositionPatient),
                PlaneOrientationSequence=_group(ImageOrientationPatient=image.ImageOrientationPatient),
                PixelMeasuresSequence=_group(PixelSpacing=image.PixelSpacing),
            )[0]
            for image in members
        ]
        del whole.ImagePositionPatient, whole.ImageOrientationPatient, whole.PixelSpacing, whole.SliceThickness
        whole.PixelData, whole.NumberOfFrames = b"".join(image.PixelData for image in members), len(members)
        whole.SOPClassUID = EnhancedMRImageStorage
        whole.save_as(folder / f"part{start}", enforce_file_format=True)
