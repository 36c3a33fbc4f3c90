"""Your configs. One can extend another: `from configs.ant_ppo import config`."""
