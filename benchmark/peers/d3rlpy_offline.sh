# d3rlpy's TD3+BC and IQL, on the data and at the budget of benchmark/commands/offline.sh. Run it from the checkout, with
# a Python that has d3rlpy, minari and MuJoCo as its argument.
set -e
python=$1

scores() {
  echo environment,steps,seed,score,evaluation,curve
  for task in pendulum reacher; do
    for seed in 1 2 3 4 5; do
      "$python" benchmark/peers/d3rlpy_offline.py "$1" --env-id minari/$task/mixed-v0 --seed $seed --threads 1 \
        --total-timesteps 10000 --eval-episodes 50 | tail -n 1
    done
  done
}

scores td3_bc >benchmark/results/scores/d3rlpy_td3_bc.csv
scores iql >benchmark/results/scores/d3rlpy_iql.csv
