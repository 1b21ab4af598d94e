# Masks, images and recurrent state. Run it from the checkout, which has the wrappers.
set -e

taxi="cleanrl/ppo_masked.py --total-timesteps 3e5"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids Taxi-v4 \
  --command "python $taxi" \
    "python cleanrl/ppo_general.py --total-timesteps 3e5 --exp-name ppo_general_taxi" \
    "python $taxi --env-wrappers benchmark.wrappers:NoMasks --exp-name ppo_masked_without_masks"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids MiniGrid-DoorKey-5x5-v0 \
  --command "python cleanrl/ppo_cnn.py" "python cleanrl/ppo_general.py"

blind="--total-timesteps 3e5 --env-wrappers benchmark.wrappers:no_velocities"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids CartPole-v1 \
  --command "python cleanrl/ppo_lstm.py $blind --exp-name ppo_lstm_no_velocities" \
    "python cleanrl/ppo_general.py $blind --lstm-size 64 --exp-name ppo_general_no_velocities" \
    "python cleanrl/ppo.py $blind --exp-name ppo_no_velocities"
