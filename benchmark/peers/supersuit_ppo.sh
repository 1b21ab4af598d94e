# Stable-Baselines3's PPO on simple_spread, at the budget of benchmark/commands/mappo.sh. Run it from the checkout, with
# a Python that has stable-baselines3, supersuit and mpe2 as its argument.
set -e

scores() {
  echo environment,steps,seed,score,evaluation,curve
  for seed in 1 2 3 4 5; do
    "$1" benchmark/peers/supersuit_ppo.py --settings "$2" --seed $seed --total-timesteps 307200 --eval-episodes 200 | tail -n 1
  done
}

scores "$1" ours >benchmark/results/scores/sb3_supersuit.csv
scores "$1" tutorial >benchmark/results/scores/sb3_supersuit_tutorial.csv
