import json
import os

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_unc import UncertaintyError, find_cases
from monai_unc.io.case import Case
from monai_unc.io.naming import name_cases


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(source, root, **settings):
    return {case.name: [str(path.relative_to(root)) for path in case.files] for case in find_cases(source, **settings)}


def test_a_folder_tree(tmp_path):
    touch(tmp_path, "a/scan.nii.gz", "b/scan.nii.gz", "b/._scan.nii.gz", "x.nrrd", "x.mha", "pair.hdr", "pair.img")
    touch(
        tmp_path, "p_0000.nii.gz", "p_0001.nii.gz", "q_0003.nii", "labelsTr/p.nii.gz", "notes.txt", "out/p/p_seg.nii.gz"
    )
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert listed(tmp_path, tmp_path, exclude=tmp_path / "out") == {
        "a_scan": ["a/scan.nii.gz"],
        "b_scan": ["b/scan.nii.gz"],
        "x_nrrd": ["x.nrrd"],
        "x_mha": ["x.mha"],
        "pair": ["pair.hdr"],
        "p": ["p_0000.nii.gz", "p_0001.nii.gz"],
        "q_0003": ["q_0003.nii"],
    }
    assert listed(tmp_path / "p_0000.nii.gz", tmp_path) == {"p": ["p_0000.nii.gz", "p_0001.nii.gz"]}


def test_a_long_numbered_series_is_not_one_case(tmp_path):
    touch(tmp_path, *(f"test_{number:04}.png" for number in range(12)))
    assert len(find_cases(tmp_path)) == 12


def test_a_decathlon_dataset_json(tmp_path):
    touch(tmp_path, "imagesTs/b_0000.nii.gz", "imagesTs/b_0001.nii.gz")
    content = {"training": [{"image": "./imagesTr/a.nii.gz", "label": "x.nii.gz"}], "test": ["./imagesTs/b.nii.gz"]}
    (tmp_path / "dataset.json").write_text("\ufeff" + json.dumps(content))
    assert listed(tmp_path / "dataset.json", tmp_path) == {
        "a": ["imagesTr/a.nii.gz"],
        "b": ["imagesTs/b_0000.nii.gz", "imagesTs/b_0001.nii.gz"],
    }


@pytest.mark.parametrize(
    "text",
    [
        "case,image\n007,scans/a.nii.gz\nb,scans/b.nii.gz\n",
        "\ufeffsep=;\r\nCohort, 2026;;\r\n\r\n"
        " Case ;Image;Age\r\n007; scans\\a.nii.gz ;61,5\r\n;;\r\n;scans/b.nii.gz\r\n",
        'image\tcase\n"scans/a.nii.gz"\t007\n# left out\nimage\tcase\nscans/b.nii.gz\tb\nscans/b.nii.gz\tb',
    ],
)
def test_a_csv_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text.encode())
    assert listed(tmp_path / "cases.csv", tmp_path) == {"007": ["scans/a.nii.gz"], "b": ["scans/b.nii.gz"]}


def test_a_csv_with_a_column_for_each_channel(tmp_path):
    (tmp_path / "cases.csv").write_text("case,image_1,image_0\np,adc.nii,t2.nii\n")
    assert listed(tmp_path / "cases.csv", tmp_path) == {"p": ["t2.nii", "adc.nii"]}
    (tmp_path / "cases.csv").write_text("image,image 2,path\nt2.nii,adc.nii,somewhere\n")
    assert listed(tmp_path / "cases.csv", tmp_path) == {"t2": ["t2.nii", "adc.nii"]}


@pytest.mark.parametrize(("name", "encoding"), [("a.csv", "cp1252"), ("a.csv", "utf-8"), ("a.txt", "utf-16")])
def test_a_list_in_each_of_excels_encodings(tmp_path, name, encoding):
    text = 'case;image;notes\r\nMüller;sc\\Müller.nii.gz;"25 °C,\r\nthen 30 €"\r\n'
    (tmp_path / name).write_bytes(text.replace(";", "\t" if name == "a.txt" else ";").encode(encoding))
    assert listed(tmp_path / name, tmp_path) == {"Müller": ["sc/Müller.nii.gz"]}


def test_an_excel_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    page = book.create_sheet("Cases")
    for row in (["Cohort 2026"], [], ["Case", "Image", "Age"], [7, "a.nii.gz", 61.5], ["008", "b.nii.gz"], [None]):
        page.append(row)
    book.save(tmp_path / "cases.xlsx")
    assert listed(tmp_path / "cases.xlsx", tmp_path) == {"7": ["a.nii.gz"], "008": ["b.nii.gz"]}
    book.copy_worksheet(page)
    book.save(tmp_path / "cases.xlsx")
    with pytest.raises(UncertaintyError, match="a list on each of the sheets Cases, Cases Copy"):
        find_cases(tmp_path / "cases.xlsx")


def test_rows_that_become_no_case_are_named(tmp_path):
    (tmp_path / "cases.csv").write_text("image\na.nii\n# b.nii\na.nii\n")
    assert [(each.source[-6:], each.reason) for each in find_cases(tmp_path / "cases.csv").left_out] == [
        ("line 3", "comments"),
        ("line 4", "repeats of an earlier entry"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cases.csv", b"image\n", "no scans in"),
        ("cases.csv", b"a.nii.gz\nb.nii.gz\n", "no header with an `image` column"),
        ("cases.csv", b"case,image\na,a.nii\nb,\n", "line 3: the row names no image"),
        ("cases.csv", b"case,image\na,b,c.nii\n", "line 2: there are more cells"),
        ("cases.csv", b'case,image,notes\na,a.nii,"moved\nb,b.nii,ok\n', "line 2: a quote is left open"),
        ("cases.csv", b'image;notes\na.nii;ok\nb.nii;"5 cm\nc.nii;3 cm"\n', "line 3: a quote is left open"),
        ("cases.csv", b"case,image\n# 1,a.nii\n#2,b.nii\n", "line 2: '# 1' could be a name or the start of a comment"),
        ("cases.xlsx", b"case,image\n", "is not an Excel workbook"),
        ("cases.ods", b"PK", "neither a scan .* nor a list"),
        ("dataset.json", b'{"training": [{"label": "a.nii"}]}', "entry 1 of `training` names no image"),
        ("dataset.json", b'{"training": [1,]}', "not valid JSON"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UncertaintyError, match=message):
        find_cases(tmp_path / name)


NAMES = st.one_of(st.text(max_size=300), st.sampled_from(["..", "../x", "/x", "A", "a", "run.json", "é" * 200]))


@given(st.lists(NAMES, min_size=1, max_size=6))
def test_names_are_distinct_and_stay_inside_the_output_folder(tmp_path_factory, names):
    root = tmp_path_factory.getbasetemp()
    cases = name_cases([Case(name, (root / f"{number}.nii",)) for number, name in enumerate(names)])
    assert len({case.name.casefold() for case in cases}) == len(names)
    for case in cases:
        assert (root / case.name).resolve().parent == root.resolve()
        assert len(os.fsencode(f".{case.name}_mutual_information.nii.gz.partial")) <= 255
        assert case.name != "run.json"
