#!/usr/bin/env bash
# Everything that needs real GPUs, in under 8 minutes: the tests, compute-sanitizer, steps at 128K,
# and benchmarks beside PyTorch. It goes on past a failure, and writes one report.
#
#   scripts/gpu_check.sh [REPORT]      by default runs/gpu_check.txt
#
# PYTHON names a Python that has PyTorch. TOKENS replaces 128K, and ONLY keeps the checks whose
# names match it, as a regular expression. The exit status is 0 if every check that applies to these
# GPUs passed, 1 if one failed, and 2 if none failed but one was skipped.
set -uo pipefail
report=$(realpath -m "${1:-$(dirname "$0")/../runs/gpu_check.txt}")
cd "$(dirname "$0")/.." || exit 1
mkdir -p "$(dirname "$report")" && : >"$report" || exit 1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=${PYTHON:-python3} tokens=${TOKENS:-131072} deadline=460 summary=() table=() failed=0 skipped=0

outcome() {
    summary+=("$(printf '%-8s%s' "$1" "$2")")
    echo "${summary[-1]}"
    [[ $1 != FAILED ]] || failed=$((failed + 1))
    [[ $1 != skipped ]] || skipped=$((skipped + 1))
}

# Takes a name, the seconds that it may take, and the command. Returns 0 if it ran and passed, and
# leaves its output in $work/output.
check() {
    local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS status=1
    shift 2
    [[ $name == build* || $name =~ ${ONLY:-.} ]] || return 1
    if ((limit <= 0)); then
        outcome skipped "$name: out of time"
    elif [[ $1 == scripts/mpirun.sh && -n ${NO_MULTI_GPU:-} ]]; then
        outcome skipped "$name: this build has one rank"
    elif [[ $1 != */* ]] && ! command -v "$1" >/dev/null; then
        outcome skipped "$name: there is no $1"
    else
        printf '\n==== %s\n$ %s\n' "$name" "$*" >>"$report"
        timeout -k 5 "$limit" "$@" >"$work/output" 2>&1 </dev/null
        status=$?
        cat "$work/output" >>"$report"
        case $status in
        0) outcome passed "$name ($((SECONDS - start)) s)" ;;
        124 | 137) outcome FAILED "$name: not done after $limit s" ;;
        *) outcome FAILED "$name: exit status $status" ;;
        esac
    fi
    return "$status"
}

time_attention() { # a name, and the arguments of dev/bench/attention
    check "speed of attention, $1" 45 $bf16/dev/bench/attention "${@:2}" "$best" || return
    table+=("| attention, $1 | $(awk '/^forward / { f = $4 } /^backward / { b = $4 }
        END { printf "%.0f forward, %.0f backward TFLOP/s", f / 1000, b / 1000 }' "$work/output") |")
}

time_steps() { # a name, and the command
    check "$1" 60 "${@:2}" -e d12 --layers "$layers" -i "$work/text" -t "$tokens" -x 3 -o none \
        --attention "$best" || return
    table+=("| $1 | $(grep '^step' "$work/output" | tail -n 1 | grep -oE '[0-9.]+[kM]? (s|tok/s)\b|MFU [^|]*%' | paste -sd, - | sed 's/,/, /g') |")
}

# A line for each GPU that CUDA shows. The list in CUDA_VISIBLE_DEVICES ends at its first bad entry.
visible_gpus() {
    local all id ids
    all=$(nvidia-smi --query-gpu=index,uuid,memory.total,compute_cap --format=csv,noheader,nounits 2>/dev/null) || return
    IFS=, read -ra ids <<<"${CUDA_VISIBLE_DEVICES-$(cut -d, -f1 <<<"$all" | paste -sd,)}"
    for id in "${ids[@]}"; do
        case $id in
        MIG-*) echo "0, $id, 0, ${all##*, }" && break ;; # a process can use only one MIG instance
        GPU-*) grep -F ", $id" <<<"$all" || break ;;
        *) grep "^${id// /}," <<<"$all" || break ;;
        esac
    done
}

{ date && git describe --always --dirty; nvidia-smi; nvcc --version; } >>"$report" 2>&1
gpus=$(visible_gpus | wc -l)
IFS=', ' read -r _ _ mib capability < <(visible_gpus)
echo "visible GPUs: $gpus" | tee -a "$report"
if [[ -z ${NO_MULTI_GPU:-} ]] && ! make -s DEVICE=cuda toolchain >>"$report" 2>&1; then
    echo "note: the build for several ranks lacks something (see the report); trying NO_MULTI_GPU=1"
    export NO_MULTI_GPU=1
fi
bf16=build/cuda-bf16 fp32=build/cuda-fp32
for p in bf16 fp32; do
    check "build $p" 150 make -s -j"$(nproc)" DEVICE=cuda PRECISION=$p programs dev-programs
done

# The most telling checks come first, in case time runs out. The later ones use the best kernels
# that passed, so that one hang does not use up every time limit.
kernels=(plain ampere) best=plain
if [[ $capability == 9.0 ]]; then
    kernels+=(hopper)
else
    outcome n/a "attention bf16, hopper: it needs compute capability 9.0"
fi
for k in "${kernels[@]}"; do
    check "attention bf16, $k" 30 $bf16/dev/tests/attention "$k"
    [[ ${summary[-1]} == FAILED*", $k: "* ]] && continue
    best=$k
    [[ $k == plain ]] || check "attention bf16, $k, atomic dQ" 30 $bf16/dev/tests/attention "$k" atomic
done
check "attention fp32" 30 $fp32/dev/tests/attention
for p in bf16 fp32; do
    check "operations $p" 30 build/cuda-$p/dev/tests/operations
done
gradients=("$bf16/test_gpt_cp" --attention "$best")
check "gradients bf16, one rank" 30 "${gradients[@]}" --arch llama --kv-heads 1 -x 3
check "gradients fp32, one rank" 30 $fp32/test_gpt_cp --arch llama --kv-heads 1 -x 3

time_attention "causal, $tokens × 12 × 64" "$tokens" 12 64
time_attention "causal, $tokens × 4 × 128" "$tokens" 4 128
time_attention "documents of 4K, $tokens × 12 × 64" "$tokens" 12 64 documents
time_attention "a step of a ring of 8, $((tokens / 8)) × 12 × 64" $((tokens / 8)) 12 64 ring-step

# A GPU with little memory is also slow, so it gets smaller runs.
layers=12 peer_tokens=$tokens
if ((${mib:-0} < 60000)); then
    layers=1 peer_tokens=$((tokens / 32))
fi
: >"$work/text"
while (($(wc -c <"$work/text") <= tokens)); do cat data/sample.txt >>"$work/text"; done
time_steps "d12 with --layers $layers at $tokens tokens, one GPU" $bf16/train_gpt_cp

# With fewer GPUs than ranks, these go through host memory rather than NCCL.
ranks=$((gpus >= 4 ? 4 : 2))
long=(-i "$work/text" -t "$tokens" --heads 4)
check "transfers" 30 scripts/mpirun.sh $ranks $bf16/dev/tests/transfers
check "reference at $tokens tokens" 90 $fp32/train_gpt_cp "${long[@]}" --layers 1 -x 1 \
    --init sharp --dump-grads "$work/one" -o none
for scheme in ring ulysses megatron balanced; do
    layout=(--cp "$ranks" --cp-scheme "$scheme")
    small=("${gradients[@]}" --heads 4 "${layout[@]}" -z 1 --doc-mask -x 3)
    check "gradients bf16, $scheme" 30 scripts/mpirun.sh $ranks "${small[@]}"
    check "gradients fp32 at $tokens tokens, $scheme" 60 scripts/mpirun.sh $ranks \
        $fp32/test_gpt_cp "${long[@]}" --layers 1 "${layout[@]}" --reference "$work/one"
    if ((gpus > 1)); then
        time_steps "d12 with --layers $layers at $tokens tokens, $gpus GPUs, $scheme" \
            scripts/mpirun.sh "$gpus" $bf16/train_gpt_cp --cp "$gpus" --cp-scheme $scheme
    else
        # NCCL 2.30 lets ranks share a GPU. Older versions do if they take them for different hosts.
        # shellcheck disable=SC2016  # each rank's shell expands it
        check "gradients bf16, $scheme, over NCCL on one GPU" 30 scripts/mpirun.sh 2 sh -c \
            'NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"' sh \
            "${small[@]}"
    fi
done
check "gradients bf16, TP and SP" 30 scripts/mpirun.sh $ranks "${gradients[@]}" --tp 2 --sp -x 3
if ((${mib:-0} < 48000)); then
    outcome n/a "offsets past 2^31: they need 45 GiB"
else
    check "offsets past 2^31" 30 $bf16/dev/tests/far "$best"
fi

for tool in memcheck racecheck synccheck; do
    check "compute-sanitizer $tool" 45 compute-sanitizer --tool $tool --error-exitcode 1 \
        "${gradients[@]}" -t 300 --layers 1 --doc-mask
done

# These let the trainer choose its kernels, so they run only if the best ones are right.
bench=(env PYTHONPATH=dev "$python" dev/bench/bench.py --device cuda --tokens "$peer_tokens" --rounds 1)
if [[ $best == "${kernels[-1]}" ]]; then
    check "benchmark of attention" 150 "${bench[@]}" --only attention
    check "benchmark of a step" 150 "${bench[@]}" --only step
else
    outcome skipped "benchmarks beside PyTorch: the ${kernels[-1]} attention failed"
fi

verdict=PASS status=0
((skipped == 0)) || verdict=INCOMPLETE status=2
((failed == 0)) || verdict=FAIL status=1
printf '%s\n' "" "==== summary, after $SECONDS s" "${summary[@]}" >>"$report"
name=$(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null | head -n 1)
printf '%s\n' "" "| $name, $best attention | Measured |" "|---|---|" "${table[@]}" \
    "| checks | $verdict: $failed failed, $skipped skipped |" | tee -a "$report"
printf '\nThe report is %s\n' "$report"
exit $status
