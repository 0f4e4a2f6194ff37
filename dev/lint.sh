#!/usr/bin/env bash
# Runs every linter on all the code. With --fix it formats the code instead.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=build/lint-venv
if ! cmp -s dev/lint-requirements.txt $venv/requirements.txt; then
    echo "installing into $venv: $(paste -sd' ' dev/lint-requirements.txt)"
    python3 -m venv $venv
    $venv/bin/pip install -q -r dev/lint-requirements.txt
    cp dev/lint-requirements.txt $venv/requirements.txt
fi

mapfile -t c_files < <(find ./*.cu llmc dev -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
if [[ ${1:-} == --fix ]]; then
    clang-format -i "${c_files[@]}"
    $venv/bin/ruff check --quiet --fix-only
    exec $venv/bin/ruff format --quiet
fi

echo "clang-format, ruff, mypy, shellcheck"
clang-format --dry-run --Werror "${c_files[@]}"
$venv/bin/ruff format --quiet --check
$venv/bin/ruff check --quiet
$venv/bin/mypy --no-error-summary
shellcheck .ci/run scripts/*.sh dev/*.sh dev/gpusim/run

echo "compiler warnings"
for precision in fp32 bf16; do
    make -s -j"$(nproc)" DEVICE=cpu PRECISION=$precision BUILD=build/lint-$precision \
        CFLAGS='-O2 -Werror' programs dev-programs >/dev/null
done
# nvcc will read the two top-level files as C++.
clang++ -fsyntax-only -Wall -Wextra -Werror -I. -x c++ train_gpt_cp.cu test_gpt_cp.cu

echo "clang-tidy"
read -ra mpi < <(mpicc --showme:compile | sed 's/-I/-isystem/g')
tidy() {
    xargs -P "$(nproc)" -I{} clang-tidy --quiet {} -- -x c -std=gnu11 -fopenmp -I. -D_GNU_SOURCE \
        "${mpi[@]}" "$@" 2>&1 | { grep -v 'warnings\? generated' || true; }
}
printf '%s\n' "${c_files[@]}" | grep -v '\.h$' | tidy -DHAVE_ONEDNN
if [[ $(uname -m) == x86_64 ]]; then
    printf '%s\n' llmc/cpu/*.c | tidy -DPRECISION_BF16 -march=cooperlake
fi
echo "lint: clean"
