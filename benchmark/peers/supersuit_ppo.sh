# Stable-Baselines3's PPO on simple_spread, at the budget of benchmark/commands/mappo.sh. Run it from the checkout, with
# a Python that has stable-baselines3, supersuit and mpe2 as its argument.
set -e
python=$1

scores() {
  echo environment,steps,seed,score,evaluation,curve
  for seed in 1 2 3 4 5; do
    "$python" benchmark/peers/supersuit_ppo.py "$@" --seed $seed --total-timesteps 307200 --eval-episodes 200 | tail -n 1
  done
}

scores --settings ours >benchmark/results/scores/sb3_supersuit.csv
scores --settings tutorial >benchmark/results/scores/sb3_supersuit_tutorial.csv
scores --settings tutorial --gamma 0.95 >benchmark/results/scores/sb3_supersuit_gamma_95.csv
