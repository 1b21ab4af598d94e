# Runs with budgets that 2 CPU cores can afford. The docs' tables say which have been run.
set -e

short="--total-timesteps 16000 --learning-starts 1000 --eval-episodes 50"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids Pendulum-v1 \
  --command "python cleanrl/ddpg_continuous_action.py $short" \
    "python cleanrl/td3_continuous_action.py $short" \
    "python cleanrl/sac_continuous_action.py $short"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids HalfCheetah-v4 \
  --command "python cleanrl/ddpg_continuous_action.py"

python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids HalfCheetah-v4 Hopper-v4 \
  --command "python cleanrl/td3_continuous_action.py" "python cleanrl/sac_continuous_action.py"

short="--total-timesteps 240000 --buffer-size 240000 --learning-starts 20000 --exploration-fraction 0.25"
python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids Breakout-v5 \
  --command "python cleanrl/dqn_atari.py $short"

short="--total-timesteps 300000"
python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids BreakoutNoFrameskip-v4 \
  --command "python cleanrl/ppo_atari.py $short" \
    "python cleanrl/ppo_atari_lstm.py $short" \
    "python cleanrl/ppo_atari_multigpu.py $short"

python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids Breakout-v5 \
  --command "python cleanrl/ppo_atari_envpool.py $short" \
    "python cleanrl/ppo_atari_envpool_xla_jax.py --total-timesteps 1000000"

short="--num-envs 32 --num-steps 64"
python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids starpilot \
  --command "python cleanrl/ppo_procgen.py $short --total-timesteps 200000" \
    "python cleanrl/ppg_procgen.py $short --total-timesteps 400000 --n-iteration 16 --e-auxiliary 2 --num-aux-rollouts 8"

python -m cleanrl_utils.benchmark --num-seeds 1 "$@" \
  --env-ids Breakout-v5 \
  --command "python cleanrl/pqn_atari_envpool.py --total-timesteps 122880"
