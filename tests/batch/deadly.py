"""A module of its own, because each process that calls a function imports all that its module does."""

import os

from monai_unc import Model
from monai_unc.apps.batch.run import run_batch
from tests.simulated_gpu import simulated_gpu


def run_until(step, case, number, model, settings):
    """In a process of its own, which gets the signal when ``step`` of `Model` reaches this case."""
    original = getattr(Model, step)

    def deadly(self, subject, *others):
        if subject.case.name == case:
            os.kill(os.getpid(), number)
        return original(self, subject, *others)

    setattr(Model, step, deadly)
    with simulated_gpu():
        run_batch(model, **settings)
