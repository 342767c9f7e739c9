import re
import shutil

import pytest
import typer

from monai_unc import Recipe
from monai_unc.cli import app
from monai_unc.records.names import CALIBRATED_MAP, DEFAULT_MAPS, OPTIONAL_MAPS
from monai_unc.records.results import CaseRecord
from monai_unc.review.page.worklist import SCORES
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_python_examples_run(block, cohort, unlabelled_policy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(cohort / "images" / "case000.nii.gz", "scan.nii.gz")
    shutil.copy(unlabelled_policy, "policy.json")
    exec(block, {"MODEL": cohort / "model"})


def test_every_command_and_option_is_documented():
    """An option may appear under its name as a setting, such as ``model_dir``."""
    text = "".join(page.read_text() for page in PAGES)
    for name, command in typer.main.get_command(app).commands.items():
        assert f"monai-unc {name}" in text
        for each in command.params:
            if each.param_type_name == "option":
                assert any(word in text for word in (*each.opts, f"`{each.name}`")), (name, each.opts)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize(
    ("page", "fields"),
    [
        ("settings.md", Recipe.model_fields),
        ("outputs.md", [*CaseRecord.model_fields, *SCORES, *DEFAULT_MAPS, *OPTIONAL_MAPS, CALIBRATED_MAP]),
    ],
)
def test_every_setting_and_field_is_documented(page, fields):
    assert set(fields) <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))
