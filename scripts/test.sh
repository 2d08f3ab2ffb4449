#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
ensure_installed dev
cd "$root"
exec "$python" -m pytest "$@"
