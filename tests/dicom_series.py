"""DICOM series as a scanner might write them, made without any of our code."""

import numpy as np
import pydicom
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid

from tests.support import smooth_noise

PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "MRN4471993", "PatientBirthDate": "19540317"}
PATIENT |= {"StudyDate": "20260214", "AccessionNumber": "ACC88123"}
PRIVATE_WORDS = ("Müller", "M\\u00fcller", "Zoë", "MRN4471993", "19540317", "20260214", "ACC88123")
AXIAL = np.array([[1.0, 0, 0], [0, 1, 0]])


def uid(*parts):
    """With the study's date in it, as scanners have."""
    return generate_uid("1.2.826.0.1.20260214.", list(map(str, parts)))


def ball_frames(seed=0, shape=(12, 18, 20)):
    """Stored values ``(slices, rows, columns)`` that mean about 1 in a ball and about 0 around it."""
    ball = np.linalg.norm(np.indices(shape).T - np.divide(shape, 2.3), axis=-1).T < 4.5
    return np.uint16(1000 + 1000 * ball + 100 * smooth_noise(shape, seed))


def write_series(folder, frames=None, *, key=None, study=None, directions=AXIAL, spacing=(1.0, 1.0), **more):
    """One file for each slice, with names in no order. ``positions`` or ``step`` place them, and the rest are tags."""
    frames, key = ball_frames() if frames is None else frames, key or folder
    step = more.pop("step", 2 * np.cross(*directions))
    positions = more.pop("positions", np.array([-9.5, 4.25, 30]) + np.arange(len(frames))[:, None] * step)
    folder.mkdir(parents=True, exist_ok=True)
    paths, is_ct = [], more.get("Modality") == "CT"
    for number, (pixels, position) in enumerate(zip(frames, positions, strict=True)):
        image = pydicom.Dataset()
        image.file_meta = pydicom.dataset.FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        image.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        tags = {
            **PATIENT,
            "SpecificCharacterSet": "ISO_IR 100",
            "SOPClassUID": CTImageStorage if is_ct else MRImageStorage,
            "SOPInstanceUID": uid(key, number),
            "SeriesInstanceUID": uid(key),
            "StudyInstanceUID": uid("study", study or key),
            "FrameOfReferenceUID": uid("frame", study or key),
            "Modality": "MR",
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "SeriesNumber": 3,
            "InstanceNumber": number + 1,
            "ImagePositionPatient": np.round(position, 4).tolist(),
            "ImageOrientationPatient": np.round(directions, 7).ravel().tolist(),
            "PixelSpacing": list(spacing),
            "SliceThickness": 2,
            "RescaleSlope": 0.001,
            "RescaleIntercept": -1,
        }
        for name, value in (tags | more).items():
            if value is not None:
                setattr(image, name, value)
        paths.append(folder / f"I{uid('name', key, number)[-8:]}")
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


def rewrite(path, to=None, *, pixels=None, private=(), **tags):
    """Change a file, or save it changed as another image of its series. None removes a tag.

    ``private`` lists a vendor's fields as their tag, creator, type and value.
    """
    image = pydicom.dcmread(path)
    if to:
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = uid("other", to)
        to.parent.mkdir(parents=True, exist_ok=True)
    if pixels is not None:
        image.set_pixel_data(np.uint16(pixels), "MONOCHROME2", 16, generate_instance_uid=False)
    for tag, creator, kind, value in private:
        image.private_block(tag >> 16, creator, create=True).add_new(tag & 0xFF, kind, value)
    for name, value in tags.items():
        image.pop(name, None) if value is None else setattr(image, name, value)
    image.save_as(to or path)
    return to or path
