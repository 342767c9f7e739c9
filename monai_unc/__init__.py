"""Uncertainty maps and image-level scores for trained segmentation models, without retraining."""

from monai_unc import handlers, inferers, metrics, networks, transforms
from monai_unc.lazy import public_names

__all__, __getattr__, __dir__ = public_names(
    __name__,
    {
        "errors": ["UncertaintyError"],
        "metrics": metrics.__all__,
        "transforms": transforms.__all__,
        "networks": networks.__all__,
        "inferers": inferers.__all__,
        "handlers": handlers.__all__,
        "models.bundle.loader": ["load_bundle"],
        "models.medsam.loader": ["load_medsam"],
        "models.nnunet.loader": ["load_decathlon", "load_nnunet"],
        "models.segmenter": ["Segmenter"],
        "model": ["Model", "load"],
        "result": ["Result"],
        "runs.search": ["find_cases"],
        "engine.evaluator": ["UncertaintyEvaluator"],
    },
)
