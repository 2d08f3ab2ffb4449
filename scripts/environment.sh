# shellcheck shell=bash
# Sourced by the other scripts. `ensure_installed [EXTRA]` sets $python to an interpreter that has
# titan-elastic, making or finishing .venv if none has. $PYTHON, or else python3, is the one that
# .venv is made from. A torch or triton that is already there is kept.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# -P keeps the working folder from counting as an install. Python has it since 3.11.
python_succeeds() {
  "$1" -P "${@:2}" >/dev/null 2>&1
}

ensure_installed() {
  local extra=${1:-} base=${PYTHON:-python3} installer=$root/scripts/install.py
  python=$root/.venv/bin/python
  python_succeeds "$python" "$installer" check "$extra" && return

  # A .venv that has the project is brought up to date. Otherwise the user's own install counts.
  if ! python_succeeds "$python" -c 'import importlib.util as u; assert u.find_spec("titan_elastic")' &&
    python_succeeds "$base" "$installer" check "$extra"; then
    python=$base
    return
  fi

  if ! python_succeeds "$base" -c ''; then
    if [[ -n ${PYTHON:-} ]] || ! python_succeeds "$python" -c ''; then
      echo "titan-elastic needs Python 3.11 or later, and $base is older or missing." \
        "Name another in PYTHON, as in PYTHON=python3.12." >&2
      return 1
    fi
    base=$python
  fi
  "$base" -P "$installer" install "$extra" >&2
}
