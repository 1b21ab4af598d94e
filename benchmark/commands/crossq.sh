# CrossQ beside SAC at a small budget, and then its full benchmark.
set -e

short="--total-timesteps 4000 --learning-starts 1000 --eval-frequency 1000 --eval-greedy"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids Pendulum-v1 \
  --command "python cleanrl/crossq_continuous_action.py $short --critic-sizes 256 256 --exp-name crossq_short" \
    "python cleanrl/sac_continuous_action.py $short --exp-name sac_short"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 \
  --command "python cleanrl/crossq_continuous_action.py --eval-greedy"
