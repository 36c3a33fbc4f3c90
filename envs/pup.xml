<mujoco model="pup">
  <compiler angle="radian"/>
  <!-- Few solver rounds, and contacts only between the feet and the floor, keep MJX fast. -->
  <option timestep="0.005" iterations="2" ls_iterations="5">
    <flag eulerdamp="disable"/>
  </option>

  <default>
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.25 0.3 0.35 1"/>
    <joint axis="0 1 0" damping="0.4" armature="0.01"/>
    <position kp="20" forcerange="-8 8"/>
    <default class="thigh">
      <joint range="-0.6 1.6"/>
      <geom fromto="0 0 0 0 0 -0.14" size="0.022" mass="0.25"/>
      <position ctrlrange="-0.1 1.3"/>
    </default>
    <default class="shin">
      <joint range="-2.3 -0.2"/>
      <geom fromto="0 0 0 0 0 -0.14" size="0.014" mass="0.12"/>
      <position ctrlrange="-1.9 -0.5"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.14" size="0.022" mass="0.03" contype="1" friction="0.9"/>
    </default>
  </default>

  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="0.8 0.8 0.8" rgb2="0.7 0.7 0.7"/>
    <material name="tiles" texture="tiles" texuniform="true" texrepeat="2 2"/>
  </asset>

  <worldbody>
    <light directional="true" dir="0.2 0.3 -1" diffuse="0.5 0.5 0.5"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" friction="0.9" material="tiles" rgba="1 1 1 1"/>
    <body name="torso" pos="0 0 0.31">
      <freejoint/>
      <geom type="box" size="0.19 0.08 0.04" mass="3" rgba="0.95 0.55 0.1 1"/>
      <geom type="box" pos="0.22 0 0.05" size="0.05 0.04 0.035" mass="0.3" rgba="0.95 0.55 0.1 1"/>
      <body pos="0.16 0.1 0" childclass="thigh">
        <joint name="front_left_hip"/>
        <geom/>
        <body pos="0 0 -0.14" childclass="shin">
          <joint name="front_left_knee"/>
          <geom/>
          <geom class="foot"/>
        </body>
      </body>
      <body pos="0.16 -0.1 0" childclass="thigh">
        <joint name="front_right_hip"/>
        <geom/>
        <body pos="0 0 -0.14" childclass="shin">
          <joint name="front_right_knee"/>
          <geom/>
          <geom class="foot"/>
        </body>
      </body>
      <body pos="-0.16 0.1 0" childclass="thigh">
        <joint name="hind_left_hip"/>
        <geom/>
        <body pos="0 0 -0.14" childclass="shin">
          <joint name="hind_left_knee"/>
          <geom/>
          <geom class="foot"/>
        </body>
      </body>
      <body pos="-0.16 -0.1 0" childclass="thigh">
        <joint name="hind_right_hip"/>
        <geom/>
        <body pos="0 0 -0.14" childclass="shin">
          <joint name="hind_right_knee"/>
          <geom/>
          <geom class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="front_left_hip" class="thigh"/>
    <position joint="front_left_knee" class="shin"/>
    <position joint="front_right_hip" class="thigh"/>
    <position joint="front_right_knee" class="shin"/>
    <position joint="hind_left_hip" class="thigh"/>
    <position joint="hind_left_knee" class="shin"/>
    <position joint="hind_right_hip" class="thigh"/>
    <position joint="hind_right_knee" class="shin"/>
  </actuator>

  <keyframe>
    <key name="standing" qpos="0 0 0.26  1 0 0 0  0.6 -1.2  0.6 -1.2  0.6 -1.2  0.6 -1.2"/>
  </keyframe>
</mujoco>
