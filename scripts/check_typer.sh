#!/usr/bin/env bash
# Checks that the commands have the same options under other releases of typer as under the one in .venv.
#   scripts/check_typer.sh 0.16.0 0.27.3
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

options() {
    for command in $(.venv/bin/python -c "import typer, monai_unc.cli as c; print(*typer.main.get_command(c.app).commands)"); do
        COLUMNS=400 .venv/bin/monai-unc "$command" --help | grep -oE -- "--[A-Za-z-]+" | sort -u | sed "s/^/$command /"
    done
}

options >"$work/expected"
for release in "$@"; do
    .venv/bin/pip install --quiet --no-compile --no-warn-conflicts --target "$work/$release" "typer==$release"
    PYTHONPATH="$work/$release" options | diff "$work/expected" -
    PYTHONPATH="$work/$release" .venv/bin/monai-unc bundles nnunet >/dev/null
    echo "typer $release works."
done
