# Sourced by the other scripts: makes .venv if need be, installs attngen there, and activates it.
# Set TORCH to another pip requirement, such as torch==2.11.0, where your driver needs one.

make_venv() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
}

set_up() {
  local extras=$1 wanted
  command -v nvcc >/dev/null || [[ -x ${CUDA_HOME:-}/bin/nvcc ]] || extras+=,nvcc
  make_venv
  export PATH="$PWD/.venv/bin:$PATH"

  local requirements=("${TORCH:-torch==2.13.0}" --editable ".[$extras]")
  wanted="${requirements[*]} $(cksum <pyproject.toml)"
  if ! grep -qxF -- "$wanted" .venv/installed 2>/dev/null; then
    python -m pip install --disable-pip-version-check --progress-bar off "${requirements[@]}"
    echo "$wanted" >.venv/installed
  fi
}
