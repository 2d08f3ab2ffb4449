#!/usr/bin/env bash
# Trains a TorchTitan job with fault tolerance: run_elastic.sh job.toml [--section.key value ...]
# With TorchTitan 0.4: run_elastic.sh --module M --config F [--fault_tolerance.key value ...]
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
if [[ " $* " == *" --module"[\ =]* ]]; then
  export TITAN_ELASTIC_TORCHTITAN=0.4 # It counts only if no TorchTitan is installed yet.
fi
ensure_installed
exec "$python" -m titan_elastic run "$@"
