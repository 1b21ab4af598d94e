# MAPPO and IPPO. They need the extras mpe2 and jaxmarl. Run it from the checkout, which has the last game.
set -e

mappo="python cleanrl/mappo.py --eval-episodes 200 --eval-frequency 0"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids mpe2.simple_spread_v4:parallel_env mpe2.simple_speaker_listener_v4:parallel_env \
  --command "$mappo --total-timesteps 307200"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids mpe2.simple_spread_v4:parallel_env \
  --command "$mappo --total-timesteps 307200 --gamma 0.95 --exp-name mappo_gamma_95"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids jaxmarl/MPE_simple_spread_v3 \
  --command "$mappo --total-timesteps 2048000 --exp-name mappo_jaxmarl" \
    "$mappo --total-timesteps 2048000 --no-central-critic --exp-name ippo" \
    "$mappo --total-timesteps 2048000 --gamma 0.95 --exp-name mappo_gamma_95" \
    "$mappo --total-timesteps 2048000 --no-bootstrap --exp-name mappo_no_bootstrap"

smax="--env-kwargs '{\"scenario\": \"3m\"}' --log-info is_success"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids jaxmarl/HeuristicEnemySMAX \
  --command "$mappo $smax --total-timesteps 1024000 --exp-name mappo_3m"

smax="--env-kwargs '{\"scenario\": \"2s3z\"}' --log-info is_success --total-timesteps 2048000"
python -m cleanrl_utils.benchmark --num-seeds 2 "$@" \
  --env-ids jaxmarl/HeuristicEnemySMAX \
  --command "$mappo $smax --exp-name mappo_2s3z" "$mappo $smax --lstm-size 64 --exp-name mappo_2s3z_lstm"

signs="--env-backend jax --total-timesteps 409600"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids benchmark.speaker_listener:SpeakerListener \
  --command "$mappo $signs --exp-name mappo_no_memory" "$mappo $signs --lstm-size 64 --exp-name mappo_lstm"

signs="--env-backend jax --total-timesteps 102400"
python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids benchmark.speaker_listener:HonestSpeaker \
  --command "$mappo $signs --exp-name mappo_no_memory" "$mappo $signs --lstm-size 64 --exp-name mappo_lstm"
