import subprocess
import sys


def test_the_command_line_is_built_without_torch():
    code = "import sys, typer, monai_unc.cli; typer.main.get_command(monai_unc.cli.app); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "monai", "numpy"} & set(modules)
