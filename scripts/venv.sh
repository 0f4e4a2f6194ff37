#!/usr/bin/env bash
# Installs Python packages into .venv, at the versions in dev/requirements.txt, unless they are there:
#
#   scripts/venv.sh [PACKAGE...]      by default all of them
set -euo pipefail
cd "$(dirname "$0")/.."

missing=()
for pin in $(grep -E "^($(IFS='|' && echo "${*:-[a-z]+}"))==" dev/requirements.txt | xargs); do
    compgen -G ".venv/lib/*/site-packages/${pin/==/-}*.dist-info" >/dev/null || missing+=("$pin")
done
((${#missing[@]})) || exit 0

if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: these tools need Python 3.11 or later; name one: make ... PYTHON=python3.12" >&2
    exit 1
fi
echo "installing into .venv: ${missing[*]}"
[[ -e .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install -q --no-compile --disable-pip-version-check "${missing[@]}"
