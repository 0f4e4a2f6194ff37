#!/usr/bin/env bash
# GPT-2 small (d12) at 128K context on one machine with 8 GPUs, with any scheme:
#
#   make && scripts/train_node.sh ring -i shards -o runs/d12
#
# Flags after the scheme go to the trainer, and override those below.
set -euo pipefail
here=$(dirname "$0")

case ${1:-} in
ring) layout=(--cp-scheme ring) ;;
megatron) layout=(--cp-scheme megatron) ;;
# 12 heads on 8 ranks: some get two and the rest one, so attention runs at 75% at best.
ulysses) layout=(--cp-scheme ulysses) ;;
# 3 heads each, in a ring of two groups: even again.
hybrid) layout=(--cp-scheme ring --ulysses 4) ;;
*)
    echo "usage: scripts/train_node.sh ring|megatron|ulysses|hybrid -i DATA [FLAGS...]" >&2
    exit 1
    ;;
esac

# A step is four sequences, the half million tokens that GPT-2 was trained with. The learning rate
# and the warm-up are those of llm.c for that batch.
exec "$here/mpirun.sh" 8 "${TRAINER:-$here/../train_gpt_cp}" \
    -e d12 -t 128K -d 512K --rope-theta 1e6 --cp 8 "${layout[@]}" -z 1 \
    -l 6e-4 -u 700 "${@:2}"
