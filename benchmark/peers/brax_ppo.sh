# ppo_robot.py beside Brax's PPO. Run it from the checkout, with the extra `brax` installed.
# Brax's PPO needs an older JAX: give this file, as its argument, a Python that has brax and jax==0.9.*
set -e

scores=benchmark/results/scores/brax_ppo.csv
echo environment,steps,seed,score,evaluation,curve >$scores

flags="--env-id brax/hopper --total-timesteps 614400 --eval-episodes 64 --num-envs 256 --num-steps 20 --num-unrolls 1
  --num-minibatches 8 --update-epochs 4 --learning-rate 1e-3 --gamma 0.97 --hidden-sizes 64 64 --critic-sizes 256 256"
for seed in 1 2 3; do
  python cleanrl/ppo_robot.py $flags --seed $seed --desired-kl None --exp-name ppo_robot_as_brax
  "$1" benchmark/peers/brax_ppo.py $flags --seed $seed | tail -n 1 >>$scores
done
