"""Making and keeping a case's pictures, so that a report needs neither inference nor the scans."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from monai_unc.errors import UncertaintyError, first_line
from monai_unc.files.write import WriteError, whole_file, write_text
from monai_unc.report.preview import draw_preview
from monai_unc.report.slices import SliceImages, cut_slices
from monai_unc.runs.folder import RunFolder, hash_input
from monai_unc.runs.names import Case
from monai_unc.runs.records import CaseRecord
from monai_unc.runs.resume import MOST_ATTEMPTS, attempt, deaths
from monai_unc.scans.read import UnreadableScan, read_image, read_scan
from monai_unc.scans.scan import Geometry, InputRequirements, Scan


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
    mask: np.ndarray,
    uncertainty: np.ndarray,
) -> SliceImages:
    """The scan is shown only while its file is still the one that was segmented. Until then nothing is kept."""
    scan = source if isinstance(source, Scan) else None
    if isinstance(source, Case) and source.files and hash_input(source) == record.input_sha256:
        with suppress(UnreadableScan, MemoryError):
            scan = read_scan(source.files[:1], InputRequirements())
    classes = [each.labels for each in record.classes.values()]
    views = cut_slices(scan.geometry if scan else geometry, scan, mask, classes, uncertainty)
    if scan:
        with folder.writing(folder.preview_file(record.case)) as staged, whole_file(staged) as stream:
            draw_preview(record, views).save(stream, "PNG", compress_level=3)
        with folder.writing(folder.slices_file(record.case)) as staged:
            write_text(staged, views.model_dump_json())
    return views


def slices_of(folder: RunFolder, record: CaseRecord) -> SliceImages:
    """The saved views, or else new ones from the case's mask and map."""
    if views := SliceImages.load_if_whole(folder.slices_file(record.case)):
        return views
    if deaths(folder, record.case, record.mask_origin) >= MOST_ATTEMPTS:
        raise UncertaintyError("the process was killed while it drew them")
    with attempt(folder, record.case, record.mask_origin):
        mask, uncertainty = (read_image(folder.volume_file(record.case, kind)) for kind in ("seg", "uncertainty"))
        labels = mask.data[0] if len(mask.data) == 1 else mask.data
        case = Case(record.case, tuple(map(Path, record.files)))
        return save_pictures(folder, record, case, mask.geometry, labels, uncertainty.data[0])
