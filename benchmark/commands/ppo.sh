# The full benchmark of the PPO scripts.
set -e

python -m cleanrl_utils.benchmark --num-seeds 10 "$@" \
  --env-ids CartPole-v1 Acrobot-v1 MountainCar-v0 \
  --command "python cleanrl/ppo.py"

python -m cleanrl_utils.benchmark --num-seeds 5 "$@" \
  --env-ids HalfCheetah-v4 Walker2d-v4 Hopper-v4 dm_control/cheetah-run-v0 \
  --command "python cleanrl/ppo_continuous_action.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids PongNoFrameskip-v4 BeamRiderNoFrameskip-v4 BreakoutNoFrameskip-v4 \
  --command "python cleanrl/ppo_atari.py" \
    "python cleanrl/ppo_atari_lstm.py" \
    "python cleanrl/ppo_atari_multigpu.py --num-devices 2 --local-num-envs 4"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids Pong-v5 BeamRider-v5 Breakout-v5 \
  --command "python cleanrl/ppo_atari_envpool.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids Alien-v5 Amidar-v5 Assault-v5 Asterix-v5 Asteroids-v5 Atlantis-v5 BankHeist-v5 \
    BattleZone-v5 BeamRider-v5 Berzerk-v5 Bowling-v5 Boxing-v5 Breakout-v5 Centipede-v5 \
    ChopperCommand-v5 CrazyClimber-v5 Defender-v5 DemonAttack-v5 DoubleDunk-v5 Enduro-v5 \
    FishingDerby-v5 Freeway-v5 Frostbite-v5 Gopher-v5 Gravitar-v5 Hero-v5 IceHockey-v5 \
    Jamesbond-v5 Kangaroo-v5 Krull-v5 KungFuMaster-v5 MontezumaRevenge-v5 MsPacman-v5 \
    NameThisGame-v5 Phoenix-v5 Pitfall-v5 Pong-v5 PrivateEye-v5 Qbert-v5 Riverraid-v5 \
    RoadRunner-v5 Robotank-v5 Seaquest-v5 Skiing-v5 Solaris-v5 SpaceInvaders-v5 StarGunner-v5 \
    Surround-v5 Tennis-v5 TimePilot-v5 Tutankham-v5 UpNDown-v5 Venture-v5 VideoPinball-v5 \
    WizardOfWor-v5 YarsRevenge-v5 Zaxxon-v5 \
  --command "python cleanrl/ppo_atari_envpool_xla_jax.py"

python -m cleanrl_utils.benchmark --num-seeds 3 "$@" \
  --env-ids pong_v3 surround_v2 tennis_v3 \
  --command "python cleanrl/ppo_pettingzoo_ma_atari.py"
