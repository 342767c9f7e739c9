import re

import pytest
import typer

from monai_unc import Recipe
from monai_unc.cli import app
from monai_unc.io.records import CaseRecord
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("block", BLOCKS, ids=range(len(BLOCKS)))
def test_python_examples_run(block):
    exec(block, {})


def test_every_documented_command_has_its_options():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for line in re.findall(r"^monai-unc (\w+)(.*)", page.read_text(), re.MULTILINE)]
    assert len(lines) > 10
    for name, rest in lines:
        assert set(re.findall(r"--[\w-]+", rest)) <= {option for each in commands[name].params for option in each.opts}


@pytest.mark.parametrize(
    ("page", "fields"), [("settings.md", Recipe.model_fields), ("outputs.md", CaseRecord.model_fields)]
)
def test_every_setting_and_field_is_documented(page, fields):
    assert set(fields) <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))
