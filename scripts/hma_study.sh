#!/usr/bin/env bash
# Does HMA help a ViT-S? Both studies of docs/results.md, seed by seed, so that whatever has finished is paired.
# The same command continues them. Usage: scripts/hma_study.sh NIH KERMANY DEEPDRID IDRID [OUTPUT_DIR]
set -euo pipefail
out=${5:-runs}
for seeds in 0 0,1 0,1,2; do
    hma-monai study vit_s_chest --dataset_dir "$1" --ood_dirs "$2" --output_dir "$out/vit_s_chest" --seeds $seeds
    hma-monai study vit_s_fundus --dataset_dir "$3" --ood_dirs "$4" --output_dir "$out/vit_s_fundus" --seeds $seeds
done
