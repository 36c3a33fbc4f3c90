"""Whatever a model is stepped by, a policy can tell when its actuators are in another order."""

import gymnasium
import mujoco
import pytest

import jaxrl_gpu as jrl
from jaxrl_gpu.agents import Spec
from jaxrl_gpu.envs.mujoco_utils import actuator_names

MODEL = """<mujoco><worldbody><body><joint name="a"/><geom size="1"/><site name="s"/><site name="t"/>
</body></worldbody><actuator>{}{}</actuator></mujoco>"""


@pytest.mark.parametrize(
    "pair",
    [
        ('<motor site="s"/>', '<motor site="t"/>'),
        ('<motor site="s" gear="0 0 1 0 0 0"/>', '<motor site="s" gear="0 0 0 1 0 0"/>'),
        ('<position joint="a"/>', '<velocity joint="a"/>'),
    ],
)
def test_actuators_without_names_are_told_apart(pair):
    first, swapped = (
        actuator_names(mujoco.MjModel.from_xml_string(MODEL.format(*order)))
        for order in (pair, pair[::-1])
    )
    spec = Spec(None, space := jrl.Box(-1, 1, (2,)), 1, 1, actuators=first)
    spec.check_actions(space, first, "the same")
    with pytest.raises(jrl.UsageError, match="in the order"):
        spec.check_actions(space, swapped, "the other")


def test_simulators_on_the_host_name_theirs():
    pytest.importorskip("dm_control")
    batch = gymnasium.make_vec("Hopper-v5", 2, vectorization_mode="sync")
    assert jrl.make(batch).actuators == ("thigh_joint", "leg_joint", "foot_joint")
    assert jrl.make("dm_control/hopper-hop").actuators == ("waist", "hip", "knee", "ankle")
