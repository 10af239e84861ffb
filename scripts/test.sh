#!/usr/bin/env bash
# Sets everything up, then runs ruff, mypy and the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh" torch==2.14.1 torchvision==0.29.1 --editable ".[test]"
bash scripts/install_monai_label.sh
ruff check .
ruff format --check .
mypy
pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
