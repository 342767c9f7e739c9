"""An operator for the MONAI Deploy App SDK. It needs the ``deploy`` extra."""

from monai_unc.files.extras import require

require("holoscan", "deploy", "The Deploy operator")

from monai_unc.deploy.operator import UncertaintyOperator  # noqa: E402

__all__ = ["UncertaintyOperator"]
