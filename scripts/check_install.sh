#!/usr/bin/env bash
# Installs monai-unc into a fresh environment outside the checkout, and uses it there as a newcomer would.
#   scripts/check_install.sh wheel    a wheel built from the working tree
#   scripts/check_install.sh git      pip install git+file://, which takes the last commit
#   scripts/check_install.sh oldest   the working tree, with each dependency at the lower bound that pyproject.toml states
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH"
case "${1:-}" in
    wheel) pip wheel --quiet --no-deps "$checkout" && pip install --quiet --no-compile monai_unc-*.whl ;;
    git) pip install --quiet --no-compile "git+file://$checkout" ;;
    oldest)
        grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' "$checkout/pyproject.toml" | tr -d '"' | sed 's/>=/==/' >oldest.txt
        pip install --quiet --no-compile --constraint oldest.txt "$checkout[dicom]"
        ;;
    *) echo "Usage: $0 wheel|git|oldest" >&2 && exit 2 ;;
esac

bundles=$(monai-unc bundles)
package=$(dirname "$bundles")
[[ $package == "$(pwd -P)"/env/* ]]
test -f "$package/py.typed"
monai-unc demo
test -s monai-unc-demo/report.html
python -m monai.bundle run --config_file "$bundles/hippocampus/configs/inference.json" \
    --dataset_dir "$package/demo_scans/left_hippocampus.nii.gz" --output_dir out --samples 2
test -s out/left_hippocampus/left_hippocampus_preview.png
monai-unc download | grep msd_prostate
monai-unc run --help | grep "MODEL SCANS -o OUT"
monai-unc report monai-unc-demo --export slicer
if [[ $1 == oldest ]]; then # the tests of what the demo does not reach: calibrating, lists, and DICOM in and out
    pip install --quiet --no-compile --constraint oldest.txt pytest hypothesis dcm2niix dcmqi
    (cd "$checkout" && pytest -q -p no:cacheprovider tests/policy/test_where.py tests/cases/test_decisions.py tests/export/test_dicom.py)
    echo "The oldest dependencies work."
    exit
fi

# Without its extra, a model must say how to install that, and the line must work as printed.
status=0
python -m monai.bundle run --config_file "$bundles/msd_prostate/configs/inference.json" \
    --dataset_dir "$package/demo_scans" --output_dir prostate 2>refusal || status=$?
test "$status" = 2
eval "$(sed -n 's/.*install it with: //p' refusal) --quiet --no-compile"
python -c "import nnunetv2"
echo "The $1 install works."
