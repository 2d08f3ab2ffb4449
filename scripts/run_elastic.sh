#!/usr/bin/env bash
# Trains a TorchTitan job with fault tolerance: run_elastic.sh job.toml [--section.key value ...]
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
ensure_installed
exec "$python" -m titan_elastic run "$@"
