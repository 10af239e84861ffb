# Sourced by the other scripts: makes .venv, installs what the arguments name, and activates it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate
echo "Installing into .venv. The first time, this takes some minutes and 6 GB, most of it torch's CUDA libraries."
pip install "$@" | { grep --line-buffered -oE '^(Collecting [^ ]+|Installing collected packages)' || true; }
