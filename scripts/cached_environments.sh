# shellcheck shell=bash
# Sourced by the test scripts that need one of PyPI's CUDA builds of torch. Each version has an
# environment of about 7 GB in the user's cache folder. Run it in the checkout's root.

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

# Takes the version of torch, the file that pins all else, the folder of a pyproject.toml, and any
# more packages.
install_torch() {
  local version=$1 constraints=$2 project=${3:-.} folder=$cache/torch-$1
  # An interrupted install can leave half a package. uv keeps its downloads, so begin again.
  if [[ ! -e $folder/complete || ! -x $folder/bin/python ]]; then
    echo "Installing torch $version into $folder. This downloads several GB, once." >&2
    rm -rf "$folder"
    "$uv" venv --quiet --python "${PYTHON:-python3}" "$folder"
  fi
  rm -f "$folder/complete"
  grep -v -E '^(torch|triton)==' "$constraints" >"$folder/constraints.txt"
  "$uv" pip install --quiet --python "$folder/bin/python" --constraints "$folder/constraints.txt" \
    --requirements "$project/pyproject.toml" "torch==$version" pip pytest pytest-xdist "${@:4}"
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

# Takes the arguments of `install_torch`.
install_environment() {
  mkdir -p "$cache"
  (
    flock 9
    install_uv
    install_torch "$@"
  ) 9>"$cache/lock"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
