#!/usr/bin/env bash
#SBATCH --job-name=rollout
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#
# Runs the trainer and the service on the first node, and vLLM on each other node. The job ends when any of them exits.
#
#     sbatch --nodes=3 deploy/slurm.sbatch Qwen/Qwen3-8B python train.py
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
if (($# < 2 || ${#nodes[@]} < 2)); then
  echo "usage: sbatch --nodes=N slurm.sbatch MODEL TRAINER_COMMAND..., where N is 2 or more" >&2
  exit 2
fi
export ROLLOUT_MODEL=$1
shift
engine_port=${ENGINE_PORT:-8000}
read -ra vllm_args <<<"${VLLM_ARGS:---data-parallel-size $SLURM_GPUS_ON_NODE}"

# Other users can reach these nodes and read command lines, so each job passes API keys in environment variables.
generate_key() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }
export ROLLOUT_API_KEY=${ROLLOUT_API_KEY:-$(generate_key)}
export VLLM_API_KEY=${VLLM_API_KEY:-$(generate_key)}
export ROLLOUT_ENGINE_API_KEY=$VLLM_API_KEY

# The engines load checkpoints from this directory, so every node must see it at the same path.
ROLLOUT_WEIGHTS_ROOT=$(realpath --canonicalize-missing "${ROLLOUT_WEIGHTS_ROOT:-weights}")
export ROLLOUT_WEIGHTS_ROOT
mkdir -p "$ROLLOUT_WEIGHTS_ROOT"
export VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1
default_vllm_args=(
  --logprobs-mode=processed_logprobs
  --enable-lora --max-loras=4 --max-lora-rank=64 --api-server-count=1
  --weight-transfer-config='{"backend": "nccl"}'
  # vLLM's own key check omits /invocations and the routes that load weights.
  --middleware=rollout_service.engines.vllm.middleware.rollout_vllm_auth.RequireApiKey
)

# SQLite needs a local disk, and the submission directory is usually on a network file system.
scratch_directory=$(mktemp -d)
export ROLLOUT_STORE=${ROLLOUT_STORE:-sqlite:///$scratch_directory/rollout.db}

stop_processes() {
  jobs -p | xargs -r kill 2>/dev/null || true
  wait
  rm -rf "$scratch_directory"
}
trap stop_processes EXIT

engine_urls=()
for node in "${nodes[@]:1}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" --export=ALL \
    vllm serve "$ROLLOUT_MODEL" --port "$engine_port" "${default_vllm_args[@]}" "${vllm_args[@]}" &
  engine_urls+=("http://$node:$engine_port")
done
export ROLLOUT_ENGINE="${engine_urls[*]}"

rollout serve &
"$@" & # No readiness check is needed: the client waits for the service, and the service for the engines.
wait -n
