import json

import numpy as np
import pytest
import tifffile

from tests.models.nnunet_folders import configuration, v2_folder
from tests.models.test_nnunet_v2 import upstream
from tests.support import smooth_noise, volume


@pytest.mark.parametrize(
    ("reader", "shape", "spacing"),
    [("NaturalImage2DIO", (30, 41), None), ("Tiff3DIO", (9, 20, 26), None), ("Tiff3DIO", (9, 20, 26), [2.5, 1.1, 0.9])],
)
def test_a_tiff_gets_nnunets_own_mask(cli, tmp_path, reader, shape, spacing):
    stage = configuration([16, 12], [1.0, 1.0]) if len(shape) == 2 else configuration([8, 16, 12], [2.0, 1.2, 1.2])
    plans, dataset = {"image_reader_writer": reader}, {"file_ending": ".tif"}
    folder = v2_folder(tmp_path, "only", configurations={"only": stage}, plans=plans, dataset=dataset)
    scan = tmp_path / "cell_0000.tif"
    pixels = np.uint16(1000 + 200 * smooth_noise(shape))
    tifffile.imwrite(scan, pixels, resolution=(300, 300), resolutionunit="inch")  # which nnU-Net ignores
    if spacing:
        (tmp_path / "cell.json").write_text(json.dumps({"spacing": spacing}))
    upstream(folder, [scan], tmp_path / "theirs")
    cli("run", folder, scan, "-o", tmp_path / "out", "--samples", 2)
    theirs = tifffile.imread(tmp_path / "theirs.tif")
    assert len(np.unique(theirs)) > 1
    assert (theirs == volume(tmp_path / "out", "cell", "seg").T).mean() > 0.9995
