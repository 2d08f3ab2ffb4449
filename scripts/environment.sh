# shellcheck shell=bash
# Sourced by the other scripts. `ensure_installed [EXTRA]` sets $python to an interpreter that has
# titan-elastic, making .venv if none has. A torch or triton that is already there is kept.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Looks without importing, which would take seconds. -P keeps this checkout from counting.
has_modules() {
  "$1" -P -c 'import importlib.util, sys
sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' "${@:2}" 2>/dev/null
}

ensure_installed() {
  local extra=${1:-} base=${PYTHON:-python3} needed=(titan_elastic torchtitan triton)
  needed+=(cryptography psutil matplotlib prometheus_client rich)
  [[ $extra == dev ]] && needed+=(pytest xdist hypothesis kubernetes build hatchling playwright wandb ruff mypy importlinter)
  for python in "$root/.venv/bin/python" "$base"; do
    has_modules "$python" "${needed[@]}" && return
  done

  python=$root/.venv/bin/python
  echo "Installing titan-elastic into $root/.venv. This takes a few minutes, once." >&2
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed")'
  if [[ ! -x $python ]]; then
    "$base" -m venv "$root/.venv"
    if has_modules "$base" torch; then
      # --system-site-packages would miss a torch that is itself in a venv, as in AMD's images.
      "$base" -c 'import site; print(*(f"import site; site.addsitedir({path!r})"
for path in site.getsitepackages() + [site.getusersitepackages()]), sep="\n")' \
        >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/zz_base.pth"
    fi
  fi

  local constraints=$root/.venv/constraints.txt
  "$python" - "$root/constraints.txt" >"$constraints" <<'PYTHON'
import sys
from importlib.metadata import distributions

kept = {d.name: d.version for d in distributions() if d.name in ("torch", "triton")}
if "torch" in kept:  # That torch decides which triton goes with it.
    print(*(f"{name}=={version}" for name, version in kept.items()), sep="\n")
for line in open(sys.argv[1]):
    if not ("torch" in kept and line.partition("==")[0] in ("torch", "triton")):
        print(line, end="")
PYTHON
  "$python" -m pip install --quiet --no-compile -c "$constraints" -e "$root${extra:+[$extra]}" >&2
  # pip would compile on one core. Some packages ship files that are not meant to compile.
  "$python" -W ignore -m compileall -qq -j 0 "$root/.venv/lib" || true
  # Only a CPU build of torch comes without the triton that TorchTitan imports.
  has_modules "$python" triton ||
    "$python" -m pip install --quiet -c "$root/constraints.txt" triton >&2
}
