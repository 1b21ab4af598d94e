# The full benchmark of PPO and PPG on Procgen.
set -e

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids starpilot bossfight bigfish \
  --command "python cleanrl/ppo_procgen.py" \
    "python cleanrl/ppg_procgen.py"

# The paper's difficulty and budget. The last command also comes as near to its method as the flags allow.
hard="--distribution-mode hard --total-timesteps 100000000"
paper="--dual-network --separate-optimisers --num-envs 256 --num-aux-rollouts 16 --max-grad-norm inf"
paper="$paper --no-clip-vloss --vf-coef 1"
python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids starpilot bossfight bigfish \
  --command "python cleanrl/ppo_procgen.py $hard --exp-name ppo_procgen_hard" \
    "python cleanrl/ppg_procgen.py $hard --exp-name ppg_procgen_hard" \
    "python cleanrl/ppg_procgen.py $hard $paper --exp-name ppg_procgen_paper"
