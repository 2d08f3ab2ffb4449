#!/usr/bin/env bash
# Builds the ROCm image, then runs `titan-elastic doctor` and the GPU tests in it on this host's
# AMD GPUs. Arguments go to pytest. BASE_IMAGE names another rocm/pytorch image to build on.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
image=titan-elastic:rocm

if [[ ! -e /dev/kfd || ! -d /dev/dri ]]; then
  echo "test_rocm.sh: this host has no AMD GPU driver: /dev/kfd or /dev/dri is missing" >&2
  exit 1
fi

# A name without a value is passed on only if it is set here.
docker build --file scripts/Dockerfile.rocm --tag "$image" --build-arg BASE_IMAGE .

in_image() {
  # The render group goes by the host's number, since the image may have another or none.
  docker run --rm --init --ipc=host --device=/dev/kfd --device=/dev/dri \
    --group-add video --group-add "$(stat -c %g /dev/kfd)" \
    --env ROCR_VISIBLE_DEVICES --env HIP_VISIBLE_DEVICES --env CUDA_VISIBLE_DEVICES \
    "$image" "$@"
}

in_image titan-elastic doctor
# With no GPU the tests would skip, and this script would pass having checked nothing.
in_image python -c 'import sys, torch
sys.exit(not torch.cuda.device_count() and "test_rocm.sh: torch sees no GPU")'
# One at a time, because each test takes the first GPUs.
in_image python -m pytest -n 0 -m gpu "$@"
