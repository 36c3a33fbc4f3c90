"""Your own configs. One can start from another: `from configs.ant_ppo import config`."""
