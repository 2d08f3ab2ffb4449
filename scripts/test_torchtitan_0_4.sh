#!/usr/bin/env bash
# Tests this checkout on TorchTitan 0.4: tests/torchtitan_0_4, and all tests marked `all_versions`.
#
#   test_torchtitan_0_4.sh ARGUMENT...  the arguments go to pytest
#   test_torchtitan_0_4.sh --install    only the downloads
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=scripts/cached_environments.sh
source scripts/cached_environments.sh

version=$(sed -n 's/^torch==//p' constraints-0.4.txt)
install_environment "$version" constraints-0.4.txt torchtitan-0.4 s3fs transformers
[[ ${1:-} == --install ]] && exit

add_checkout "$version"
# The other files may import what only 0.2.2 has.
mapfile -t files < <(grep -rl --include='test_*.py' -e mark.all_versions -e mark.torchtitan_0_4 tests)
"$scratch/$version/bin/python" -m pytest -m '(all_versions or torchtitan_0_4) and not soak' \
  "${files[@]}" "$@"
