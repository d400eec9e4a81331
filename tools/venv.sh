#!/usr/bin/env bash
# Runs a command in this checkout's own environment, .venv, and installs that first if necessary.
# Usage: tools/venv.sh ttaod test ttaod/demo.py
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
expected=$(cat "$root"/requirements/{runtime,lite,export,tests}.txt)

if [[ $(cat "$venv/installed" 2>/dev/null) != "$expected" ]]; then
    echo "Installing into $venv. This happens once, and takes a few minutes." >&2
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable "$root[lite,export,tests]"
    echo "$expected" >"$venv/installed"
fi

PATH=$venv/bin:$PATH exec "$@"
