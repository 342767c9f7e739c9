"""Making and keeping a case's pictures, so that a report needs neither inference nor the scans."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import numpy as np

from monai_unc.cases.labels import Labels
from monai_unc.cases.reading import read_first_channel
from monai_unc.cases.truth import case_of, scheme_of
from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files.write import WriteError, whole_file, write_text
from monai_unc.policy.saved_masks import models_mask
from monai_unc.report import colours
from monai_unc.report.budget import most_for_one_of
from monai_unc.report.images import SliceImages
from monai_unc.report.preview import draw_preview
from monai_unc.report.slices import cut_slices
from monai_unc.runs.folder import RunFolder, hash_input
from monai_unc.runs.layout import CALIBRATED_MAP
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.resume import MOST_ATTEMPTS, attempt, deaths
from monai_unc.scans.read import UnreadableScan, read_geometry, read_image
from monai_unc.scans.scan import Geometry, Scan


class NoPictures(UncertaintyError):
    """A case's pictures could not be drawn. Its results are none the worse."""


@contextmanager
def drawing() -> Iterator[None]:
    """Whatever goes wrong inside becomes `NoPictures`, unless the disk is full."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        raise NoPictures(f"The pictures cannot be shown: {first_line(error)}.") from error


def save_pictures(
    folder: RunFolder,
    record: CaseRecord,
    source: Case | Scan,
    geometry: Geometry,
    volumes: Mapping[str, np.ndarray],
    *,
    cases: int,
    labels: Labels | None = None,
    earlier: SliceImages | None = None,
    correction: str | None = None,
) -> SliceImages:
    """The scan is shown only while its file is still the one that was segmented, or from ``earlier`` slices. Until then
    nothing is kept.

    Args:
        volumes: the mask as ``seg``, and the maps.
        cases: how many share the page.
        correction: the mask's id, if it is a corrected one.
    """
    scan = source if isinstance(source, Scan) else None
    if isinstance(source, Case) and source.files and hash_input(source) == record.input_sha256:
        with suppress(UnreadableScan, MemoryError):
            scan = read_first_channel(source)
    true = labels and labels.true_mask(case_of(record), geometry, scheme_of(folder, record, volumes["seg"]))
    views = cut_slices(
        scan.geometry if scan else geometry,
        scan,
        volumes["seg"],
        list(record.class_labels.values()),
        {name: volumes[name] for name in colours.TOPS if name in volumes},
        regions=record.regions,
        reference=true.voxels if true else None,
        earlier=None if scan else earlier,
        budget=most_for_one_of(cases),
    )
    policy = record.policy_sha256 if CALIBRATED_MAP in volumes else None
    drawn = {"policy_sha256": policy, "labels_sha256": _hash_labels(record, labels), "correction": correction}
    views = views.model_copy(update=drawn)
    if views.window:
        with folder.writing(folder.preview_file(record.case)) as staged, whole_file(staged) as stream:
            draw_preview(record, views).save(stream, "PNG", compress_level=1)
        with folder.writing(folder.slices_file(record.case)) as staged:
            write_text(staged, views.model_dump_json())
    return views


def _hash_labels(record: CaseRecord, labels: Labels | None) -> str | None:
    return labels.digest(case_of(record)) if labels else None


def _corrected_mask(folder: RunFolder, record: CaseRecord) -> tuple[np.ndarray, Geometry]:
    """Read the mask as someone has changed it. It must still lie on the grid of the maps."""
    path, *others = folder.corrected_masks(record.case)
    if others:
        raise UncertaintyError(f"both {path.name} and {others[0].name} were changed, so either may be the mask")
    mask, ending = read_image(path), ".nrrd" if path.suffix == ".nrrd" else ".nii.gz"
    grid = read_geometry(folder.volume_file(record.case, "uncertainty", ending))
    if not mask.geometry.matches(grid) or len(mask.data) not in (1, len(record.classes)):
        raise UncertaintyError("the corrected mask does not lie on the grid of its scan")
    voxels = mask.data[0] if len(mask.data) == 1 else mask.data
    return np.rint(voxels).astype(np.uint16), grid


def slices_of(
    folder: RunFolder, record: CaseRecord, cases: int, labels: Labels | None, correction: str | None
) -> SliceImages:
    """Return the saved views, or draw new ones if those lack the policy's map, the labels or the mask's correction."""
    views, labelled = SliceImages.load_if_whole(folder.slices_file(record.case)), _hash_labels(record, labels)
    calibrated = bool(record.policy_sha256) and folder.volume_file(record.case, CALIBRATED_MAP).is_file()
    policy = record.policy_sha256 if calibrated else None
    if (
        views
        and (views.policy_sha256, views.correction) == (policy, correction)
        and labelled in (None, views.labels_sha256)
    ):
        return views
    if deaths(folder, record.case, record.mask_origin) >= MOST_ATTEMPTS:
        raise UncertaintyError("the process was killed while it drew them")
    with attempt(folder, record.case, record.mask_origin):
        mask, geometry = _corrected_mask(folder, record) if correction else models_mask(folder, record)
        names = ["uncertainty", *[CALIBRATED_MAP] * calibrated]
        volumes = {"seg": mask} | {name: read_image(folder.volume_file(record.case, name)).data[0] for name in names}
        labels = labels if labelled else None
        return save_pictures(
            folder,
            record,
            case_of(record),
            geometry,
            volumes,
            cases=cases,
            labels=labels,
            earlier=views,
            correction=correction,
        )
