#!/usr/bin/env bash
# Installs the last commit into a clean environment outside the checkout in two ways, and runs the demo after each:
# from a wheel, without extras and with no compiler to be found; then from a git URL, with the extras.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python=$(python -c "import sys; print(sys.executable)")  # before leaving the reach of .python-version
cd "$scratch"
export NEURAL_ENCODING_CACHE="$scratch/cache"

git clone -q "$repository" source
"$python" -m venv plain
"$python" -m build -q --outdir dist source  # the wheel is built from the sdist
rm -rf source
PATH="$scratch/plain/bin" pip install -q --no-compile dist/*.whl
PATH="$scratch/plain/bin" neural-encoding demo --out from-wheel
test -s from-wheel/index.html
test -e plain/lib/*/site-packages/neural_encoding/py.typed

plain/bin/pip uninstall -q -y neural_encoding  # the libraries stay, since PyTorch takes minutes to install
plain/bin/pip install -q --no-compile "neural_encoding[maps,sentences] @ git+file://localhost$repository"
plain/bin/neural-encoding demo --out from-git
test -s from-git/index.html
