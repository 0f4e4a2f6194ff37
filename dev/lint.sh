#!/usr/bin/env bash
# Runs every linter on all the code. With --fix it formats the code instead.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv
scripts/venv.sh ruff mypy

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
shellcheck -x .ci/run scripts/*.sh dev/*.sh dev/gpusim/run

# The builds are the ones that the tests make, so after them there is little to compile.
echo "compiler warnings"
has_cuda=$(make -s cuda-toolkit 2>/dev/null && echo yes) || true
for precision in fp32 bf16; do
    build=(make -s -j"$(nproc)" WERROR=1 "PRECISION=$precision" programs dev-programs)
    "${build[@]}" DEVICE=cpu BUILD=build/test-cpu-$precision >/dev/null
    if [[ $has_cuda ]]; then
        "${build[@]}" GPU_COMPUTE_CAPABILITY=80 BUILD=build/test-sim-$precision gpusim >/dev/null
    fi
done

echo "clang-tidy"
read -ra mpi < <(mpicc --showme:compile | sed 's/-I/-isystem/g')
common=(-I. -D_GNU_SOURCE "${mpi[@]}")
tidy() { # the files that match $1 but not $2, with the other arguments as compiler flags
    printf '%s\n' "${c_files[@]}" | grep -E "$1" | grep -Ev "$2" |
        xargs -P "$(nproc)" -I{} clang-tidy --quiet {} -- "${common[@]}" "${@:3}" 2>&1 |
        { grep -v 'warnings\? generated' || true; } || failed=1
}
as_c=(-x c -std=gnu11 -fopenmp)
tidy '\.cu?$' 'cuda/|gpusim/' "${as_c[@]}" -DHAVE_ONEDNN
if [[ $(uname -m) == x86_64 ]]; then
    tidy 'cpu/.*\.c$' '^$' "${as_c[@]}" -DPRECISION_BF16 -march=cooperlake
fi
if [[ $has_cuda ]]; then
    read -ra cuda < <(make -s clang-cuda-flags)
    tidy '(cuda|gpusim)/.*\.c$' '^$' "${as_c[@]}" "${cuda[@]}" -Ibuild/gpusim -DPRECISION_BF16
    # This clang cannot parse CUTLASS, CUB or the newer intrinsics: their tests have nvcc's warnings.
    tidy '(cuda|gpusim)/.*\.cu$' '/(cutlass|cub|instructions|hopper_.*)\.' -x cuda -std=c++17 \
        --cuda-host-only -nocudalib "${cuda[@]}" -DPRECISION_BF16
else
    echo "skipped: the CUDA back end and the simulator, since there is no CUDA Toolkit here"
fi
[[ -z ${failed:-} ]] || exit 1
echo "lint: clean"
