#!/usr/bin/env bash
# Uses the library as others would: through find_package after `cmake --install`, and through `pip install`.
# Usage: check_packages.sh PYTHON BUILT_FOLDER SCRATCH_FOLDER
set -euo pipefail

python=$1
built=$2
scratch=$(realpath --canonicalize-missing "$3")
rm -rf "$scratch/installed" "$scratch/venv"
unset PYTHONPATH

cmake --install "$built" --prefix "$scratch/installed" >/dev/null
cmake -S examples/cpp -B "$scratch/example" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$scratch/installed"
cmake --build "$scratch/example"
"$scratch/example/decode_step"

# The kernels are compiled already, and it is the packaging that is checked here.
"$python" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet . \
  --config-settings=cmake.define.SPARSEMLA_CUDA=OFF --config-settings=cmake.define.SPARSEMLA_QUICK=ON
cd "$scratch"
compgen -G 'venv/lib/python*/site-packages/sparsemla/py.typed' >/dev/null
compgen -G 'venv/lib/python*/site-packages/sparsemla/_native.pyi' >/dev/null
PATH="$scratch/venv/bin"  # So no compiler can be found.
sparsemla info
sparsemla run
