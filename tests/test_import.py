import subprocess
import sys

import pytest


def test_importing_starts_no_back_end_and_loads_no_extra():
    script = (
        "import sys, jaxrl_gpu as jrl, jaxrl_gpu.interop, jaxrl_gpu.export\n"
        "[getattr(jrl, name) for name in jrl.__all__]\n"
        "from jax._src import xla_bridge\n"
        "assert not xla_bridge.backends_are_initialized()\n"
        "extras = 'torch gymnasium gymnax mujoco_playground dm_control envpool onnx wandb brax'\n"
        "assert not set(extras.split()) & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_a_command_loads_nothing_that_is_merely_installed(tmp_path):
    script = (
        "import sys\nfrom jaxrl_gpu import cli\n"
        "assert not cli.main(['train', '--config', 'cartpole_ppo', '--total-steps', '1'])\n"
        "with cli.process.as_command():\n    import jaxrl_gpu.envs.mjx\n"
        "assert not {'torch', 'warp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
