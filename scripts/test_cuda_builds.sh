#!/usr/bin/env bash
# Tests this checkout on PyPI's CUDA builds of torch. It needs a C compiler and no GPU.
#
#   test_cuda_builds.sh              tests/cuda_builds, the demo and the recovery tests
#   test_cuda_builds.sh ARGUMENT...  only tests/cuda_builds; the arguments go to pytest
#   test_cuda_builds.sh --install    only the downloads
#
# Each version has an environment in the user's cache folder. Together they take about 13 GB.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

newest=2.13.0
oldest=2.10.0 # The version in AMD's image.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/titan-elastic
uv=$cache/uv/bin/uv
# Each of the many processes would otherwise spend seconds compiling torch.
unset PYTHONDONTWRITEBYTECODE

# pip would take a CPU build of the same version from any folder that it is set up to look in.
install_uv() {
  "$uv" --version &>/dev/null && return
  "${PYTHON:-python3}" -m venv --clear "$cache/uv"
  "$cache/uv/bin/python" -m pip install --quiet uv
}

install_torch() {
  local version=$1 folder=$cache/torch-$1
  # An interrupted install can leave half a package. uv keeps its downloads, so begin again.
  if [[ ! -e $folder/complete || ! -x $folder/bin/python ]]; then
    echo "Installing torch $version into $folder. This downloads several GB, once." >&2
    rm -rf "$folder"
    "$uv" venv --quiet --python "${PYTHON:-python3}" "$folder"
  fi
  rm -f "$folder/complete"
  grep -v -E '^(torch|triton)==' constraints.txt >"$folder/constraints.txt"
  "$uv" pip install --quiet --python "$folder/bin/python" --constraints "$folder/constraints.txt" \
    --requirements pyproject.toml "torch==$version" pip pytest pytest-xdist
  "$folder/bin/python" -c 'import sys, torch
sys.exit(not torch.version.cuda and f"torch {torch.__version__} is not a CUDA build")'
  touch "$folder/complete"
}

# All checkouts share the cached environments, so this one is added in a thin layer over them.
add_checkout() {
  local version=$1 where='import site; print(site.getsitepackages()[0])'
  local cached=$cache/torch-$version/bin/python layer=$scratch/$version
  "$cached" -m venv --without-pip "$layer"
  printf '%s\nimport site; site.addsitedir("%s")\n' "$PWD" "$("$cached" -c "$where")" \
    >"$("$layer/bin/python" -c "$where")/layers.pth"
}

run_demo() {
  local layer=$scratch/$1
  "$layer/bin/python" -m titan_elastic run configs/demo.toml --job.dump_folder "$layer/demo" 2>&1 |
    tee "$layer/console" && grep -q 'replica 1 is back' "$layer/console"
}

failed=()
# Goes on after a failure, so that one run tells which versions have it.
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}

mkdir -p "$cache"
(
  flock 9
  install_uv
  install_torch "$newest"
  install_torch "$oldest"
) 9>"$cache/lock"
[[ ${1:-} == --install ]] && exit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
for version in "$newest" "$oldest"; do
  add_checkout "$version"
  # These tests mostly wait, so more of them than there are cores can run at once.
  check "tests/cuda_builds on torch $version" \
    "$scratch/$version/bin/python" -m pytest -m cuda_build -n 8 --dist load tests/cuda_builds "$@"
  (($#)) || check "the demo on torch $version" run_demo "$version"
done
# The test that is left out starts its job with run_elastic.sh, which would use the torch in .venv.
(($#)) || check "recovery on torch $oldest" \
  "$scratch/$oldest/bin/python" -m pytest tests/replica/test_recovery.py tests/replica/test_heal.py \
  tests/adapters/test_against_torchtitan.py \
  --deselect tests/replica/test_recovery.py::test_torchtitans_debug_config_learns_real_text_through_a_kill

if ((${#failed[@]})); then
  printf 'Failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
