# The transformer, and four kinds of memory side by side. Run it from the checkout, which has the tasks.
set -e

tasks=benchmark.memory_tasks
batch="--env-backend jax --num-envs 16 --num-steps 128 --num-minibatches 8 --update-epochs 4 --eval-episodes 100"
trxl="cleanrl/ppo_trxl.py --trxl-num-heads 1 --trxl-memory-length 16 --clip-coef 0.2 --vf-coef 0.1 --max-grad-norm 0.5"

# These are CleanRL's settings, but for twice its budget and a larger entropy bonus.
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids $tasks:proof_of_memory \
  --command "python $trxl $batch --total-timesteps 5e4 --init-lr 3e-4 --init-ent-coef 0.02 \
    --trxl-num-layers 4 --trxl-dim 64 --trxl-positional-encoding none"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids $tasks:t_maze \
  --command "python $trxl $batch --total-timesteps 1e6 --anneal-steps 1e6 --init-lr 1e-3 --init-ent-coef 0.01 \
    --trxl-num-layers 2 --trxl-dim 32 --trxl-positional-encoding none --gamma 0.99 \
    --eval-env-kwargs '{\"discount\": 0.99}'"

mkdir -p runs
patch --output runs/ppo_mingru.py cleanrl/ppo_lstm.py benchmark/mingru.patch
alike="$batch --total-timesteps 2e5 --gamma 0.9 --gae-lambda 0.5 --norm-adv"
rates="--learning-rate 1e-3 --ent-coef 1e-3"
python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids $tasks:repeat_previous \
  --command "python cleanrl/ppo.py $alike $rates --exp-name no_memory" \
    "python cleanrl/ppo_lstm.py $alike $rates --exp-name lstm" \
    "python runs/ppo_mingru.py $alike $rates --exp-name mingru" \
    "python $trxl $alike --anneal-steps 2e5 --init-lr 1e-3 --init-ent-coef 1e-3 \
      --trxl-num-layers 2 --trxl-dim 64 --trxl-positional-encoding relative --exp-name transformer"
