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
exec mpirun --oversubscribe --bind-to none -np "$ranks" "$@"
