# The settings of --tuned, and the defaults on the tasks that no other file covers. Run it from the checkout.
set -e

launcher=("$@")
tuned() {  # the script, its first seed, more flags, and the tasks
  python -m cleanrl_utils.benchmark --num-seeds 5 --start-seed "$2" "${launcher[@]}" \
    --env-ids "${@:4}" \
    --command "python cleanrl/$1.py --tuned --eval-greedy --eval-episodes 50 --exp-name $1_tuned $3"
}

tuned ppo 1 "" CartPole-v1 Acrobot-v1 LunarLander-v3
tuned ppo 6 "" MountainCar-v0
tuned dqn 1 "" CartPole-v1 Acrobot-v1 MountainCar-v0 LunarLander-v3
tuned ppo_continuous_action 1 "" Pendulum-v1 MountainCarContinuous-v0 Swimmer-v4 HalfCheetah-v4 Walker2d-v4
tuned ppo_continuous_action 6 "" Hopper-v4
tuned ppo_masked 1 "" Taxi-v4
tuned ppo_lstm 11 "--env-wrappers benchmark.wrappers:no_velocities" CartPole-v1

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids LunarLander-v3 \
  --command "python cleanrl/ppo.py" "python cleanrl/dqn.py"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids MountainCarContinuous-v0 Swimmer-v4 \
  --command "python cleanrl/ppo_continuous_action.py"
