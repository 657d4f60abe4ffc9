# What is not set here is SeparateClipPPO's default.
CartPoleSwingup-v0:
  policy: MlpPolicy
  n_envs: 32
  n_timesteps: !!float 1e6
  env_kwargs:
    links: 1
