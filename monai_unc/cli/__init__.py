"""The ``monai-unc`` command. It only parses arguments, and imports torch no sooner than a command needs it."""

import os

from monai_unc.cli.commands import app

# Torch then asks Linux for huge pages, which spares large tensors most of their page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__all__ = ["app"]
