#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the build lacks, where that needs no password.
# Otherwise it only names them: CMake downloads Highway and GoogleTest, or says what to do.
set -u

python=$1
compiler=${CXX:-c++}

has_header() { "$compiler" -x c++ -E - <<<"#include <$1>" >/dev/null 2>&1; }
succeeds() { "$python" -c "$1" >/dev/null 2>&1; }

if ! succeeds 'import sys; sys.exit(sys.version_info < (3, 10))'; then
  echo "sparsemla needs Python 3.10 or later. Name one with: make PYTHON=/path/to/python" >&2
  exit 1
fi
version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')

missing=()
command -v "$compiler" >/dev/null || missing+=(g++)
succeeds 'import ensurepip' || missing+=("python$version-venv")
succeeds 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' || missing+=("python$version-dev")
has_header hwy/base.h || missing+=(libhwy-dev)
has_header gtest/gtest.h || missing+=(libgtest-dev)
((${#missing[@]} > 0)) || exit 0

apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet --quiet)
((EUID == 0)) || apt=(sudo --non-interactive "${apt[@]}")
if ! "${apt[@]}" --version >/dev/null 2>&1; then
  echo "Cannot install ${missing[*]} without apt and root. Going on without them." >&2
  exit 0
fi

echo "Installing ${missing[*]}"
"${apt[@]}" update
for package in "${missing[@]}"; do
  "${apt[@]}" install --no-install-recommends "$package" || echo "Going on without $package." >&2
done
