"""A MONAI Deploy application: from a DICOM series to a SEG, a structured report and a flag.

    ulimit -s 32768
    python examples/deploy_app.py -i SERIES -o OUT -m MODEL

MODEL is what `monai-unc run` takes. If a `policy.json` lies in its folder, that flags the cases.
"""

import json
from pathlib import Path

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Operator, parse_args
from monai.deploy.operators import DICOMDataLoaderOperator, DICOMSeriesSelectorOperator

import monai_unc
from monai_unc.deploy import UncertaintyOperator

#: One selection for each channel of the model.
RULES = {"selections": [{"name": "image", "conditions": {"Modality": "(?i)^(CT|MR)$"}}]}


class Triage(Operator):
    """Stands for whatever your pipeline does with the flag."""

    def setup(self, spec):
        spec.input("cases")

    def compute(self, op_input, op_output, context):
        for case in op_input.receive("cases"):
            print(f"{case['case']}: review {case['review']}.", *case["reasons"])


class SegmentationApp(Application):
    def compose(self):
        paths = parse_args(self.argv)
        policy = Path(paths.model) / "policy.json"
        model = monai_unc.load(paths.model, policy=policy if policy.is_file() else None)
        loader = DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=Path(paths.input), name="loader")
        selector = DICOMSeriesSelectorOperator(self, rules=json.dumps(RULES), all_matched=True, name="selector")
        segmenter = UncertaintyOperator(self, model=model, output_folder=paths.output, name="segmenter")
        self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
        self.add_flow(selector, segmenter, {("study_selected_series_list", "study_selected_series_list")})
        self.add_flow(segmenter, Triage(self, name="triage"), {("cases", "cases")})


if __name__ == "__main__":
    SegmentationApp().run()
