"""``python -m monai_unc``, which is how ``torchrun`` starts the command."""

from monai_unc.cli import app

app(prog_name="monai-unc")
