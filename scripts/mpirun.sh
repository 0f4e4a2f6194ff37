#!/usr/bin/env bash
# mpirun for a machine of any size: scripts/mpirun.sh RANKS PROGRAM [FLAGS...]
# It also works as root, with more ranks than cores, and in a container.
#
# A script that must pass its own signals on to the job runs this file with `.`. Afterwards
# `cancelled` is 1 if a signal other than SIGUSR1 came.
set -euo pipefail
ranks=${1:?usage: scripts/mpirun.sh RANKS PROGRAM [FLAGS...]}
shift

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
if ((${SLURM_JOB_NUM_NODES:-1} == 1)); then
    : "${OMPI_MCA_mpi_yield_when_idle:=1}"                # a waiting rank gives up its core
    : "${OMPI_MCA_btl_vader_single_copy_mechanism:=none}" # containers often forbid the faster way
    : "${OMPI_MCA_plm_rsh_agent:=false}"                  # there is no need for ssh
    : "${OMPI_MCA_pml:=ob1}" "${OMPI_MCA_btl:=^tcp,ofi,openib,uct,usnic}" # nor to look for networks

    # Everything talks over loopback. But mpirun still listens on one port of every interface, and
    # neither Open MPI 4 nor 5.0 has a setting against that.
    : "${OMPI_MCA_oob_tcp_if_include:=127.0.0.0/8}" "${NCCL_SOCKET_IFNAME:=lo}"
    export OMPI_MCA_mpi_yield_when_idle OMPI_MCA_btl_vader_single_copy_mechanism OMPI_MCA_pml \
        OMPI_MCA_btl OMPI_MCA_plm_rsh_agent OMPI_MCA_oob_tcp_if_include NCCL_SOCKET_IFNAME
fi

# On SIGTERM, Ctrl-C or a closed output pipe, mpirun ends the ranks before they can save. But it
# passes SIGUSR1 on and waits for them, so this script turns all of those into SIGUSR1.
relay() {
    cat 2>/dev/null || { kill -USR1 $$ && cat >/dev/null; } || true
}

# mpirun drops a signal that comes before its ranks have started. So a signal waits, for at most ten
# seconds, until the job's first byte of output has removed this file.
starting=$(mktemp)
stop() {
    for _ in {1..100}; do
        [[ -e $starting ]] || break
        sleep 0.1 || true
    done
    kill "-$1" "$mpirun" 2>/dev/null || true
    interrupted=1
}

# This runs in mpirun's process group, and ends that group if this script is killed.
watch_and_relay() {
    trap '' TERM
    (while kill -0 $$; do sleep 1; done && kill 0) </dev/null &>/dev/null &
    dd bs=1 count=1 2>/dev/null || true
    rm -f "$starting"
    relay
}

# With -m, a job has a process group of its own, which Ctrl-C does not reach. The relay of stderr
# holds the pipe to the relay of stdout open, as descriptor 3. So waiting for the job waits for both.
set -m
mpirun --oversubscribe --bind-to none -np "$ranks" "$@" \
    2> >(trap '' TERM && relay 3>&1 >&2) | watch_and_relay &
mpirun=$(jobs -p) job=$!
set +m

cancel() {
    cancelled=1
    stop "$1"
}

# A second Ctrl-C ends the job at once.
interrupt() {
    trap 'cancel TERM' INT
    cancel USR1
}

export cancelled=0
trap interrupt INT
trap 'cancel USR1' USR2 TERM HUP QUIT XCPU ALRM
trap 'stop USR1' USR1
for ((interrupted = 1; interrupted; )); do # a signal also ends a wait
    interrupted=0 status=0
    wait "$job" || status=$?
done
trap - INT USR1 USR2 TERM HUP QUIT XCPU ALRM
(exit "$status") # in a subshell, so that it does not end a script that has read this file
