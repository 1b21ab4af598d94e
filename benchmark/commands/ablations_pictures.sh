# The ablation of value clipping on Atari, Procgen and PettingZoo.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids PongNoFrameskip-v4 BeamRiderNoFrameskip-v4 BreakoutNoFrameskip-v4 \
  --command "python cleanrl/ppo_atari.py" \
    "python cleanrl/ppo_atari.py --no-clip-vloss --exp-name ppo_atari_unclipped"

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids starpilot bossfight bigfish \
  --command "python cleanrl/ppo_procgen.py" \
    "python cleanrl/ppo_procgen.py --no-clip-vloss --exp-name ppo_procgen_unclipped" \
    "python cleanrl/ppg_procgen.py" \
    "python cleanrl/ppg_procgen.py --no-clip-vloss --exp-name ppg_procgen_unclipped"

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids pong_v3 surround_v2 tennis_v3 \
  --command "python cleanrl/ppo_pettingzoo_ma_atari.py" \
    "python cleanrl/ppo_pettingzoo_ma_atari.py --no-clip-vloss --exp-name ppo_pettingzoo_ma_atari_unclipped"
