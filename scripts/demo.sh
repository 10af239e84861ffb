#!/usr/bin/env bash
# Sets everything up, then runs the whole main job on synthetic images.
source "$(dirname "$0")/setup.sh" --editable .
hma-monai demo "$@"
