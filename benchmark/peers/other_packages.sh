# ppo_general.py beside Stable-Baselines3, on other people's tasks. Run it from the checkout, after
# pip install sb3-contrib flappy-bird-gymnasium popgym minigrid highway-env
set -e

scores=benchmark/results/scores/stable_baselines3.csv
echo environment,steps,seed,score,evaluation,curve >$scores

both() {
  python cleanrl/ppo_general.py "$@" $ours --num-seeds 3 --eval-episodes 20 --exp-name ppo_general_other_packages
  python benchmark/peers/at_defaults.py "$@" $theirs --seeds 1 2 3 >>$scores
}

both --env-id flappy_bird_gymnasium:FlappyBird-v0 --total-timesteps 102400 \
  --env-kwargs '{"use_lidar": false, "score_limit": 100}'
both --env-id highway_env:highway-fast-v0 --total-timesteps 8192
both --env-id minigrid:MiniGrid-DoorKey-5x5-v0 --total-timesteps 51200
ours="--lstm-size 64" theirs=--lstm both --env-id popgym:popgym-PositionOnlyCartPoleEasy-v0 --total-timesteps 30720
