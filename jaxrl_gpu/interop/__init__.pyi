from .gymnasium import GymnasiumEnv as GymnasiumEnv, GymnasiumVectorEnv as GymnasiumVectorEnv
from .sb3 import SB3VecEnv as SB3VecEnv
from .torch import TorchVectorEnv as TorchVectorEnv
