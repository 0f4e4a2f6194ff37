#!/usr/bin/env bash
# Everything that needs real GPUs, in under 8 minutes: the tests, compute-sanitizer, steps at 128K,
# and benchmarks beside PyTorch. It goes on past a failure, and writes one report.
#
#   scripts/gpu_check.sh [REPORT]      by default runs/gpu_check.txt
#
# PYTHON names a Python that has PyTorch. TOKENS replaces 128K, and ONLY keeps the checks whose
# names match it, as a regular expression.
set -uo pipefail
report=$(realpath -m "${1:-$(dirname "$0")/../runs/gpu_check.txt}")
cd "$(dirname "$0")/.." || exit 1
mkdir -p "$(dirname "$report")" && : >"$report" || exit 1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=${PYTHON:-python3} tokens=${TOKENS:-131072} deadline=460 summary=() failed=0

outcome() {
    summary+=("$(printf '%-8s%s' "$1" "$2")")
    echo "${summary[-1]}"
    [[ $1 != FAILED ]] || failed=1
}

check() { # its name, the seconds that it may take, and the command
    local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS status
    shift 2
    [[ $name == build* || $name =~ ${ONLY:-.} ]] || return 0
    if ((limit <= 0)); then
        outcome skipped "$name: out of time"
    elif [[ $1 == scripts/mpirun.sh && -n ${NO_MULTI_GPU:-} ]]; then
        outcome skipped "$name: this build has one rank"
    elif [[ $1 != */* ]] && ! command -v "$1" >/dev/null; then
        outcome skipped "$name: there is no $1"
    else
        printf '\n==== %s\n$ %s\n' "$name" "$*" >>"$report"
        timeout -k 5 "$limit" "$@" >>"$report" 2>&1 </dev/null
        status=$?
        case $status in
        0) outcome passed "$name ($((SECONDS - start)) s)" ;;
        124 | 137) outcome FAILED "$name: not done after $limit s" ;;
        *) outcome FAILED "$name: exit status $status" ;;
        esac
    fi
}

# A line for each GPU that CUDA shows. The list in CUDA_VISIBLE_DEVICES ends at its first bad entry.
visible_gpus() {
    local all id ids
    all=$(nvidia-smi --query-gpu=index,uuid,compute_cap --format=csv,noheader 2>/dev/null) || return
    IFS=, read -ra ids <<<"${CUDA_VISIBLE_DEVICES-$(cut -d, -f1 <<<"$all" | paste -sd,)}"
    for id in "${ids[@]}"; do
        case $id in
        MIG-*) echo "$id, ${all##*, }" && break ;; # a process can use only one MIG instance
        GPU-*) grep -F ", $id" <<<"$all" || break ;;
        *) grep "^${id// /}," <<<"$all" || break ;;
        esac
    done
}

{ date && git describe --always --dirty; nvidia-smi; nvcc --version; } >>"$report" 2>&1
gpus=$(visible_gpus | wc -l)
echo "visible GPUs: $gpus" | tee -a "$report"
if [[ -z ${NO_MULTI_GPU:-} ]] && ! make -s DEVICE=cuda toolchain >>"$report" 2>&1; then
    echo "note: the build for several ranks lacks something (see the report); trying NO_MULTI_GPU=1"
    export NO_MULTI_GPU=1
fi
bf16=build/cuda-bf16 fp32=build/cuda-fp32
for p in bf16 fp32; do
    check "build $p" 150 make -s -j"$(nproc)" DEVICE=cuda PRECISION=$p programs dev-programs
done

# The most telling checks come first, in case time runs out.
kernels=(ampere plain)
if [[ $(visible_gpus | sed -n 1p) == *", 9.0" ]]; then
    kernels=(hopper "${kernels[@]}")
else
    outcome skipped "attention bf16, hopper: it needs compute capability 9.0"
fi
for k in "${kernels[@]}"; do
    check "attention bf16, $k" 30 $bf16/dev/tests/attention "$k"
    [[ $k == plain ]] || check "attention bf16, $k, atomic dQ" 30 $bf16/dev/tests/attention "$k" atomic
done
check "attention fp32" 30 $fp32/dev/tests/attention
for p in bf16 fp32; do
    check "operations $p" 30 build/cuda-$p/dev/tests/operations
    check "gradients $p, one rank" 30 build/cuda-$p/test_gpt_cp --arch llama --kv-heads 1 -x 3
done
bench=(env PYTHONPATH=dev "$python" dev/bench/bench.py --device cuda --tokens "$tokens" --rounds 1 --only)
check "benchmark of attention" 90 "${bench[@]}" attention

: >"$work/text"
while (($(wc -c <"$work/text") <= tokens)); do cat data/sample.txt >>"$work/text"; done
check "d12 at $tokens tokens, one GPU" 60 $bf16/train_gpt_cp -e d12 -i "$work/text" -t "$tokens" \
    -x 3 -o none

# With fewer GPUs than ranks, these go through host memory rather than NCCL.
ranks=$((gpus >= 4 ? 4 : 2))
long=(-i "$work/text" -t "$tokens" --heads 4)
check "transfers" 30 scripts/mpirun.sh $ranks $bf16/dev/tests/transfers
check "reference at $tokens tokens" 90 $fp32/train_gpt_cp "${long[@]}" --layers 1 -x 1 \
    --init sharp --dump-grads "$work/one" -o none
for scheme in ring ulysses megatron balanced; do
    layout=(--cp "$ranks" --cp-scheme "$scheme")
    check "gradients bf16, $scheme" 30 scripts/mpirun.sh $ranks $bf16/test_gpt_cp --heads 4 \
        "${layout[@]}" -z 1 --doc-mask -x 3
    check "gradients fp32 at $tokens tokens, $scheme" 60 scripts/mpirun.sh $ranks \
        $fp32/test_gpt_cp "${long[@]}" --layers 1 "${layout[@]}" --reference "$work/one"
    if ((gpus > 1)); then
        check "d12 at $tokens tokens, $gpus GPUs, $scheme" 45 scripts/mpirun.sh "$gpus" \
            $bf16/train_gpt_cp -e d12 -i "$work/text" -t "$tokens" -x 3 --cp "$gpus" \
            --cp-scheme $scheme -o none
    fi
done
check "gradients bf16, TP and SP" 30 scripts/mpirun.sh $ranks $bf16/test_gpt_cp --tp 2 --sp -x 3
check "offsets past 2^31" 30 $bf16/dev/tests/far

for tool in memcheck racecheck synccheck; do
    check "compute-sanitizer $tool" 45 compute-sanitizer --tool $tool --error-exitcode 1 \
        $bf16/test_gpt_cp -t 300 --layers 1 --doc-mask
done
check "benchmark of a step" 150 "${bench[@]}" step

printf '%s\n' "" "==== summary, after $SECONDS s" "${summary[@]}" >>"$report"
echo "The report is $report"
exit $failed
