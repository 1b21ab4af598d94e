# Classic control in JAX, beside EnvPool's.
set -e

both() {
  python -m cleanrl_utils.benchmark --num-seeds 10 "${flags[@]}" \
    --env-ids "${@:3}" \
    --command "python cleanrl/$1.py $2 --exp-name $1_jax" \
      "python cleanrl/$1.py $2 --exp-name $1_envpool --env-backend envpool"
}
flags=("$@")

both ppo "" CartPole-v1 Acrobot-v1
both dqn "" CartPole-v1
both ppo_continuous_action --tuned Pendulum-v1
both sac_continuous_action "--total-timesteps 8000 --learning-starts 1000 --batch-size 64" Pendulum-v1
