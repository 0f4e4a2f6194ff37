#!/usr/bin/env bash
# mpirun for one machine of any size: scripts/mpirun.sh RANKS PROGRAM [FLAGS...]
# It also works as root, with more ranks than cores, and in a container.
set -euo pipefail
ranks=${1:?usage: scripts/mpirun.sh RANKS PROGRAM [FLAGS...]}
shift

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
: "${OMPI_MCA_mpi_yield_when_idle:=1}"                # a waiting rank gives up its core
: "${OMPI_MCA_btl_vader_single_copy_mechanism:=none}" # containers often forbid the faster way
: "${OMPI_MCA_plm_rsh_agent:=false}"                  # there is no need for ssh
: "${OMPI_MCA_pml:=ob1}" "${OMPI_MCA_btl:=^tcp,ofi,openib,uct,usnic}" # nor to probe for networks
export OMPI_MCA_mpi_yield_when_idle OMPI_MCA_btl_vader_single_copy_mechanism OMPI_MCA_pml \
    OMPI_MCA_btl OMPI_MCA_plm_rsh_agent

# On SIGTERM, Ctrl-C or a closed output pipe, mpirun ends the ranks before they can save. But it
# passes SIGUSR1 on and waits for them, so this script turns all of those into SIGUSR1.
relay() {
    cat 2>/dev/null || { kill -USR1 $$ && cat >/dev/null; } || true
}
mpirun='' requested=''
stop() {
    requested=$1 interrupted=1
    [[ -z $mpirun || -z $requested ]] || kill "-$requested" "$mpirun" 2>/dev/null || true
}
on_ctrl_c=USR1 # and a second one ends the job at once
trap 'stop $on_ctrl_c; on_ctrl_c=TERM' INT
trap 'stop USR1' USR1 USR2 TERM HUP QUIT XCPU ALRM

# mpirun drops a signal that comes before its ranks have started. So the job's first byte of output
# tells this script, by SIGURG, to send that signal again.
relay_output() {
    dd bs=1 count=1 2>/dev/null || true
    kill -URG $$ 2>/dev/null || true
    relay
}
trap 'stop "$requested"' URG

# With -m, a job has a process group of its own, which Ctrl-C does not reach. The relay of stderr
# holds the pipe to the relay of stdout open, as descriptor 3. So waiting for the job waits for both.
set -m
mpirun --oversubscribe --bind-to none -np "$ranks" "$@" 2> >(relay 3>&1 >&2) | relay_output &
mpirun=$(jobs -p) job=$!
(while kill -0 $$; do sleep 1; done && stop TERM) &>/dev/null & # in case this script is killed
watcher=$!
disown "$watcher"
set +m

trap 'kill -- "-$watcher"' EXIT
for ((interrupted = 1; interrupted; )); do # a signal also ends a wait
    interrupted=0 status=0
    wait "$job" || status=$?
done
exit "$status"
