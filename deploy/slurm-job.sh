#!/bin/bash
#SBATCH --job-name=ddp-job
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Runs one job on an allocation, with a coordinator of its own. Before the time limit, the job
# writes a checkpoint and is queued again. All nodes must see the current folder.
#   sbatch slurm-job.sh submit job.yaml
#   sbatch slurm-job.sh run --output out train.py --lr 0.1
set -eu
: "${2:?give the arguments of ddpctl, such as: submit job.yaml}"

# A requeue keeps the id, so the coordinator finds its job again, perhaps on another host.
state=$PWD/.ddpctl-$SLURM_JOB_ID
install -d -m 700 "$state"
rm -f "$state/coordinator.pem" "$state/addresses"
ddpctl init "$state" --host "$HOSTNAME" >/dev/null
mkfifo "$state/addresses"
ddp-coordinator --quiet --listen 0.0.0.0:0 --http off --state "$state/state.db" --linger 180 \
  --tls-cert "$state/coordinator.pem" --tls-key "$state/coordinator.key" \
  --tokens "$state/tokens" >"$state/addresses" &
read -r addresses <"$state/addresses"
[[ $addresses =~ :([0-9]+)\" ]]
export DDP_COORDINATOR=$HOSTNAME:${BASH_REMATCH[1]} DDP_CA=$state/ca.pem
client=(ddpctl --token-file "$state/admin.token")
is() { [[ $("${client[@]}" --json jobs --state "$1") == *'"id"'* ]]; }
finish() {
  scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true # Only the workers get it.
  [[ ! -v workers ]] || wait "$workers" || true
  kill $(jobs -p) 2>/dev/null || true
  wait
  rm -r "$state"
  exit "$1"
}

if is paused; then
  "${client[@]}" resume 1
elif ! "${client[@]}" status 1 &>/dev/null; then
  "${client[@]}" "$1" --detach --set "workers=$SLURM_NTASKS" --set ship=false "${@:2}" || finish $?
fi

srun --kill-on-bad-exit=0 ddp-worker --quiet --token-file "$state/worker.token" \
  --unconfined --allow-commands &
workers=$!
"${client[@]}" logs --follow 1 &

# With SIGTERM the workers drain by themselves, and Slurm knows whether the job comes back.
trap 'wait; exit 143' TERM
trap '"${client[@]}" pause --force 1 || true; is succeeded || scontrol requeue "$SLURM_JOB_ID"' USR1
until wait -n -p ended "$workers" $! || true; [[ -v ended ]]; do :; done
if is succeeded; then finish 0; fi
"${client[@]}" status 1 || true
if is failed || is cancelled; then finish 1; fi
# The workers have gone, and a requeue may still bring others.
exit 1
