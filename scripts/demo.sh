#!/usr/bin/env bash
# Trains on text at a short context, and then continues at 128K with each sequence split over ranks.
#
#   scripts/demo.sh [DATA]      by default on this project's own source
#
# RANKS (2) is the number of ranks, OUT (a new folder in runs/) is where the runs go, and MODEL
# replaces the model's flags, as token shards need: MODEL='--vocab 50257'.
set -euo pipefail
data=${1:-}
if [[ -n $data && ! -f $data ]]; then
    echo "error: DATA=$data is not a file" >&2
    exit 1
fi
[[ -z $data || $data == /* ]] || data=$PWD/$data
cd "$(dirname "$0")/.."
ranks=${RANKS:-2}

# Shows a command and runs it. SIGTERM or Ctrl-C asks it to save, and ends the demo.
show() {
    echo "\$ mpirun -np $ranks $*"
    # shellcheck source=scripts/mpirun.sh
    . scripts/mpirun.sh "$ranks" "$@"
    ((!cancelled)) || exit 75
}

every_50th_step() {
    trap '' INT TERM
    while IFS= read -r line; do
        if [[ ! $line =~ ^(step|epoch)\  || $line =~ ^step\ +(1|[0-9]*[05]0)/ ]]; then
            echo "$line"
        fi
    done
}

if [[ -z ${DEVICE:-} ]] && nvidia-smi -L &>/dev/null && ! make -s cuda-toolkit; then
    echo "note: so this demo runs on the CPU"
    export DEVICE=cpu
fi
make --no-print-directory -j4 all
mkdir -p runs
out=${OUT:-$(mktemp -d "runs/demo-$(date +%m%d-%H%M)-XXX")}
mkdir -p "$out"
if [[ -z $data ]]; then
    data=$out/source.txt
    cat ./*.cu llmc/*.[ch] llmc/*/*.[ch] >"$data"
fi

# A processor without bf16 is about a third as fast, so it gets `tiny` at half its width.
if [[ -n ${MODEL:-} ]]; then
    read -ra model <<<"$MODEL"
elif [[ $(./train_gpt_cp --version) == *bf16* || $(readlink train_gpt_cp) == *cuda* ]]; then
    model=(-e tiny)
else
    model=(-e tiny --channels 64 --heads 1)
fi

echo
echo "== 1. Learn at 256 tokens per sequence. The ranks take different sequences (data parallelism)."
show ./train_gpt_cp -i "$data" "${model[@]}" -t 256 -b 4 -d 2K -x 600 \
    -o "$out/short" > >(every_50th_step)

# A sequence and its last target are 131,073 tokens, and a token may take up to four bytes.
long_data=$data
if ! ./train_gpt_cp -i "$data" "${model[@]}" -t 1 -x 0 | awk '/^train / && $2 <= 131072 { exit 1 }'; then
    echo "note: $data is shorter than one sequence of 128K, so it is repeated"
    long_data=$(mktemp -d "$out/repeated-XXX")
    for ((copy = 0; copy * $(wc -c <"$data") < 8 * 131073; copy++)); do
        cp "$data" "$long_data/$copy-${data##*/}"
    done
fi

echo
echo "== 2. Continue at 131,072 tokens per sequence. The ranks share each sequence (Ring Attention)."
echo "   The loss starts higher: this model has never seen a token more than 255 places back."
show ./train_gpt_cp -i "$long_data" -e "$out/short" -t 128K -d 128K -x 2 -o "$out/long"

echo
echo "Done in $((SECONDS / 60))m$((SECONDS % 60))s. Logs and checkpoints are in $out."
echo "To go on: scripts/mpirun.sh $ranks ./train_gpt_cp -o $(printf %q "$out/long") --resume -x 10"
