# PQN with its authors' settings, and PPO, on MinAtar.
set -e

pqn="cleanrl/pqn.py --num-envs 128 --num-steps 32 --update-epochs 2 --num-minibatches 32 --learning-rate 5e-4"
pqn="$pqn --exploration-fraction 0.1 --eval-greedy --eval-episodes 128 --eval-frequency 1000000"
ppo="cleanrl/ppo_cnn.py --num-envs 64 --num-steps 64 --update-epochs 2 --num-minibatches 16 --learning-rate 1e-3"
ppo="$ppo --hidden-sizes 128 --gae-lambda 0.7 --no-clip-vloss --ent-coef 0.1 --eval-episodes 128 --eval-frequency 0"
set -- --seeds-per-process 1 "$@"

python -m cleanrl_utils.benchmark --num-seeds 3 --runs-dir runs/minatar "$@" \
  --env-ids gymnax/Asterix-MinAtar gymnax/Breakout-MinAtar \
  --command "python $pqn --total-timesteps 5242880"

python -m cleanrl_utils.benchmark --num-seeds 3 --runs-dir runs/minatar "$@" \
  --env-ids gymnax/Freeway-MinAtar gymnax/SpaceInvaders-MinAtar \
  --command "python $pqn --total-timesteps 2621440"

# Both on one game, with one budget.
python -m cleanrl_utils.benchmark --num-seeds 5 --runs-dir runs/minatar-breakout "$@" \
  --env-ids gymnax/Breakout-MinAtar \
  --command "python $pqn --total-timesteps 2097152" "python $ppo --total-timesteps 2097152"

python -m cleanrl_utils.plot runs/minatar --out results/minatar
python -m cleanrl_utils.plot runs/minatar-breakout --out results/minatar-breakout
