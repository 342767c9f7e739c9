"""What a rehearsal taught about where a mask is wrong, as plain data: a network with one small hidden layer."""

from typing import Self

import numpy as np
from pydantic import BaseModel, model_validator
from scipy.special import expit

#: What is known of a voxel for one class. `voxel_inputs` says what each is.
VOXEL_INPUTS = (
    *("inside", "doubt", "doubt_logit", "doubt_close", "doubt_around", "edge_close", "edge_around"),
    *("against_prior", "against_place", "has_prior", "misfit", "size", "class_doubt", "usual_doubt"),
)


class ErrorModel(BaseModel):
    """``hidden`` has a row for each of `VOXEL_INPUTS` and a last one of offsets. ``output`` ends in its offset too."""

    hidden: list[list[float]]
    output: list[float]

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if [len(row) + 1 for row in self.hidden] != [len(self.output)] * (len(VOXEL_INPUTS) + 1):
            raise ValueError("error_model")
        return self

    def chance(self, rows: np.ndarray) -> np.ndarray:
        """That the mask is wrong about the class, for each row of `VOXEL_INPUTS`."""
        hidden, output = np.array(self.hidden, np.float32), np.array(self.output, np.float32)
        return expit(np.maximum(rows @ hidden[:-1] + hidden[-1], 0) @ output[:-1] + output[-1])
