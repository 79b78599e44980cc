#!/usr/bin/env bash
# Runs an nvcc command that has -Xptxas=--verbose, and fails if a kernel spills registers or its wgmma is serialised.
# ptxas reports both as mere notes. The object file is deleted then, so that an incremental build fails again;
# ccache replays the notes on a hit.
set -u

log=$("$@" 2>&1)
status=$?
if ((status != 0)); then
  echo "$log" >&2
  exit "$status"
fi

faults='C751[0-5]|[1-9][0-9]* bytes spill (stores|loads)'
if grep -E -B1 "$faults" <<<"$log" >&2; then
  while (($# > 1)); do
    [[ $1 == -o ]] && rm -f "$2"
    shift
  done
  echo "error: a kernel spills registers or serialises wgmma" >&2
  exit 1
fi
