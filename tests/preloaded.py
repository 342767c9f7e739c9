"""What the server of `tests.processes` imports once, so that no process forked from it has to."""

import gc
from importlib import import_module

for name in (
    "monai.bundle",
    "torch.distributed.run",
    "matplotlib.backends.backend_svg",
    "monai_unc.apps.batch.run",
    "monai_unc.engine.evaluator",
    "monai_unc.models.bundle.loader",
    "tests.models.hosts",
    "tests.shortcuts",
):
    import_module(name)
gc.freeze()
