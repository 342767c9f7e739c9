import re
import subprocess
import sys
from pathlib import Path

import typer

from monai_unc import Recipe
from monai_unc.cli import app


def test_the_command_line_is_built_without_torch():
    code = "import sys, typer, monai_unc.cli; typer.main.get_command(monai_unc.cli.app); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "monai", "numpy"} & set(modules)


def test_the_help_states_the_recipes_real_defaults():
    options = {each.name: getattr(each, "help", "") for each in typer.main.get_command(app).commands["run"].params}
    for name in ("samples", "dropout", "placement", "rate", "tta", "seed", "fft_axes"):
        value = re.escape(str(getattr(Recipe(), name)))
        assert re.search(rf"Default: {value}\b|\b{value} \(default\)", options[name])


def test_the_help_shows_what_to_type_and_no_python_types(cli):
    for name in typer.main.get_command(app).commands:
        assert not re.findall(r"<\w[^>]*>|\{\w+\.*}|\[]", cli(name, "--help") + cli("--help")), name
    assert "run MODEL SCANS -o OUT [OPTIONS]" in cli("run", "--help")


def test_bundles_prints_a_folder_that_monai_can_run(cli):
    assert (Path(cli("bundles").strip()) / "overlay" / "uncertainty.json").is_file()
    assert (Path(cli("bundles", "nnunet").strip()) / "configs" / "inference.json").is_file()
    assert "msd_prostate" in cli("bundles", "prostate", code=2)
