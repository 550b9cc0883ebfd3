#!/usr/bin/env bash
# From ImageNet-1k and the four OOD sets to the papers' table. docs/imagenet.md says where to get them.
#
#   scripts/imagenet_table.sh TRAIN_SOURCE VAL_SOURCE OOD_FOLDER OUT [options of compare_prompts.py]
set -euo pipefail
[ $# -ge 4 ] || { sed -n '2,4s/^# \?//p' "$0" >&2; exit 2; }
train=$1 val=$2 ood=$3 out=$4
shift 4
for folder in iNaturalist SUN Places dtd/images; do
  [ -d "$ood/$folder" ] || { echo "error: $ood/$folder: no such folder" >&2; exit 1; }
done
python "$(dirname "$0")/compare_prompts.py" --train "$train" --id "$val" --classes imagenet --shots 16 \
  --ood "iNaturalist=$ood/iNaturalist" "SUN=$ood/SUN" "Places=$ood/Places" "Textures=$ood/dtd/images" \
  --methods voso coop-fast --out "$out" "$@"
