from pathlib import Path

import numpy as np
import pytest

from monai_unc import UncertaintyError
from monai_unc.io.names import Case
from monai_unc.io.scan import Geometry
from monai_unc.models.medsam.boxes import open_boxes

HEADER = "case,slice,class,x0,y0,x1,y1\n"


def boxes(tmp_path, text, name="boxes.csv"):
    (tmp_path / name).write_text(text)
    geometry = Geometry.from_affine((50, 40, 5), np.eye(4))
    return [(*box.kind.labels, *box[1:]) for box in open_boxes(tmp_path / name).boxes(Case("007", (Path(),)), geometry)]


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "007,2,tumour,3,4,20,40\nother,1,liver,1,1,9,9\n",
        "\ufeffMy boxes\r\n\r\nImage;Z;Label;X Min;Y Min;X Max;Y Max\r\n"
        "007.nii.gz;2,0;tumour;3,5;4;19,2;42\r\nb;1;Liver;1;1;9;9\r\n;;;;;;",
    ],
)
def test_boxes_as_spreadsheets_save_them(tmp_path, text):
    assert boxes(tmp_path, text) == [(2, 2, 3, 4, 20, 40)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("007,2,a,30,4,10,10", "line 2: x1 and y1 must exceed"),
        ('007,2,a,3,4,"1,024",10', "x1 is '1,024'"),
        ("007,2,a,3,4,nan,10", "plain number"),
        ("007,,a,3,4,20,10", "needs a slice"),
        ("007,5,a,3,4,20,10", "lies outside"),
        ("007,2,a,100,4,200,10", "lies outside"),
        ("007,2,a,0.1,0.2,0.6,0.7", "not fractions"),
        ("007,2,0,3,4,20,10", "0 is the background"),
        ("007,2,a,3,4,20,10\n007,2,,3,4,20,10", "line 3: the box names no class"),
    ],
)
def test_a_doubtful_box_is_refused(tmp_path, row, message):
    with pytest.raises(UncertaintyError, match=message):
        boxes(tmp_path, HEADER + row)
