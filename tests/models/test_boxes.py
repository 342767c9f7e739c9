import json
from pathlib import Path

import numpy as np
import pytest

from monai_unc import UncertaintyError
from monai_unc.io.case import Case
from monai_unc.io.scan import Geometry
from monai_unc.models.medsam.boxes import DrawnGrid, open_boxes

HEADER = "case,slice,class,x0,y0,x1,y1\n"


def boxes(tmp_path, text, name="boxes.csv", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    case = Case("007", (Path(),))
    grid = DrawnGrid.of(case, Geometry.from_affine((50, 40, 5), np.eye(4)))
    return [(*box.kind.labels, *box[1:]) for box in open_boxes(tmp_path / name).boxes(case, grid)]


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


@pytest.mark.parametrize(
    ("delimiter", "row"),
    [(";", "1.020;4,5;20;30"), (";", "1.020;4;20;30"), ("\t", "1.020\t4\t20\t30"), (",", '1.020,"4,5",20,30')],
)
def test_a_point_that_may_group_thousands_is_refused(tmp_path, delimiter, row):
    with pytest.raises(UncertaintyError, match=r"line 2: x0 is '1\.020'.* thousands separator"):
        boxes(tmp_path, (HEADER + "007,2,a,").replace(",", delimiter) + row)


@pytest.mark.parametrize(
    ("delimiter", "row"), [(",", "1.020,4,20,30"), (";", "1.020;4.5;20;30"), (";", "1,0200;4;20;30")]
)
def test_a_decimal_mark_that_is_certain_is_read(tmp_path, delimiter, row):
    assert boxes(tmp_path, (HEADER + "007,2,a,").replace(",", delimiter) + row) == [(1, 2, 1, 4, 20, 30)]


def test_an_empty_list_is_not_blamed_on_its_encoding(tmp_path):
    with pytest.raises(UncertaintyError, match="has no header"):
        boxes(tmp_path, "")


def test_a_class_with_a_decimal_comma_keeps_its_number(tmp_path):
    assert boxes(tmp_path, HEADER.replace(",", ";") + "007;2,0;5,0;1,0;4,0;20,0;30,0") == [(5, 2, 1, 4, 20, 30)]


@pytest.mark.parametrize(
    ("word", "encoding"),
    [("печень", "cp1251"), ("Ж1", "cp1251"), ("ђак", "cp1251"), ("ήπαρ", "cp1253"), ("肝臓", "cp932"), ("肝", "gbk")],
)
def test_a_list_in_another_code_page_is_refused(tmp_path, word, encoding):
    text = f"{HEADER}007,2,{word},1,1,9,9"
    with pytest.raises(UncertaintyError, match="save it as CSV UTF-8"):
        boxes(tmp_path, text, encoding=encoding)
    assert boxes(tmp_path, text, encoding="utf-16") == boxes(tmp_path, text) == [(1, 2, 1, 1, 9, 9)]


@pytest.mark.parametrize("word", ["lésion à gauche", "coração", "Größe 5 µm³", "pää", "Þórður", "œsophage"])
def test_western_windows_text_keeps_its_letters(tmp_path, word):
    path, case = tmp_path / "boxes.csv", Case("007", (Path(),))
    path.write_text(f"{HEADER}007,2,{word},1,1,9,9", "cp1252")
    (box,) = open_boxes(path).boxes(case, DrawnGrid.of(case, Geometry.from_affine((9, 9, 5), np.eye(4))))
    assert box.kind.name == word


def test_a_box_without_a_class_among_named_ones_is_refused(tmp_path):
    box = {"case": "007", "slice": 2, "x0": 1, "y0": 1, "x1": 9, "y1": 9}
    with pytest.raises(UncertaintyError, match="box 1: the box names no class"):
        boxes(tmp_path, json.dumps([box, box | {"class": "liver"}]), "boxes.json")


def test_composed_and_decomposed_letters_are_one_class(tmp_path):
    assert [box[0] for box in boxes(tmp_path, HEADER + "007,2,l\u00e9sion,1,1,9,9\n007,3,le\u0301sion,1,1,9,9")] == [
        1,
        1,
    ]


def test_every_row_is_matched_refused_or_named(tmp_path):
    path, case = tmp_path / "boxes.csv", Case("ct_01", (Path(),))
    path.write_text(HEADER + "ct_01,1,a,1,1,9,9\nCT_01,2,a,1,1,9,9\nct_02,3,a,1,1,9,9\n")
    grid = DrawnGrid.of(case, Geometry.from_affine((9, 9, 5), np.eye(4)))
    assert [box.k for box in open_boxes(path).boxes(case, grid)] == [1, 2]
    assert [each.source for each in open_boxes(path).unused([case])] == [f"{path}, line 4"]
    path.write_text(path.read_text() + "ct-1,4,b,1,1,9,9\n")
    with pytest.raises(UncertaintyError, match="line 5: there is a case ct_01 but none ct-1"):
        open_boxes(path).unused([case])
