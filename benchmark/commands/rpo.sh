# RPO beside PPO, with and without the bootstrap at time limits.
set -e

mkdir -p runs
patch --output runs/ppo_continuous_action_no_bootstrap.py cleanrl/ppo_continuous_action.py benchmark/no_bootstrap.patch

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids Pendulum-v1 \
  --command "python cleanrl/rpo_continuous_action.py --total-timesteps 1e6" \
    "python cleanrl/ppo_continuous_action.py --exp-name ppo_continuous_action_pendulum" \
    "python runs/ppo_continuous_action_no_bootstrap.py --exp-name ppo_no_bootstrap_pendulum"
