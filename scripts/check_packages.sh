#!/usr/bin/env bash
# Uses the library as others would: through find_package after `cmake --install`, and through `pip install`.
# Usage: check_packages.sh PYTHON BUILT_FOLDER SCRATCH_FOLDER WHEEL
set -euo pipefail

python=$1
built=$2
scratch=$(realpath --canonicalize-missing "$3")
wheel=$4
rm -rf "$scratch/installed" "$scratch/venv" "$scratch/broken"
unset PYTHONPATH

cmake --install "$built" --prefix "$scratch/installed" >/dev/null
cmake -S examples/cpp -B "$scratch/example" -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$scratch/installed"
cmake --build "$scratch/example"
"$scratch/example/decode_step"

"$python" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet "$wheel"
cd "$scratch"
compgen -G 'venv/lib/python*/site-packages/sparsemla/py.typed' >/dev/null
compgen -G 'venv/lib/python*/site-packages/sparsemla/_native.pyi' >/dev/null
compgen -G 'venv/lib/python*/site-packages/sparsemla-*.dist-info/licenses/NOTICE' >/dev/null

# The extension may need only what every Linux has. A library that auditwheel had to copy into the wheel fails here
# too, since `pip install .` would go without it.
needed=$(readelf --dynamic venv/lib/python*/site-packages/sparsemla/_native*.so | grep NEEDED)
if grep -Ev '\[(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux.*)\.so' <<<"$needed"; then
  echo "The extension needs the libraries above, which another machine may lack." >&2
  exit 1
fi

# The loader finds these empty files first, and so can load none of the libraries that the build machine has.
mkdir broken
touch broken/{libhwy.so.1,libgomp.so.1,libcudart.so.12,libcudart.so.13}
export LD_LIBRARY_PATH="$scratch/broken"
PATH="$scratch/venv/bin"  # So no compiler can be found.
sparsemla info
sparsemla run --backend cpu
OMP_NUM_THREADS=3,1 python -c 'import sparsemla; assert sparsemla.cpu_threads() == 3'
