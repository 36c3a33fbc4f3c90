from .api import train as train
from .config import Config as Config
from .envs.base import Env as Env, Outcome as Outcome
from .envs.checker import check_env as check_env, check_fused as check_fused
from .envs.registry import make as make
from .envs.vectorize import Vectorize as Vectorize
from .errors import TrainingError as TrainingError, UsageError as UsageError
from .evaluation import evaluate as evaluate
from .kernels import FuseWarning as FuseWarning, fuse as fuse
from .loop import init as init, train_step as train_step, train_steps as train_steps
from .policy import Policy as Policy
from .project import load_config as load_config
from .result import Result as Result, load_run as load_run
from .spaces import (
    Box as Box,
    Dict as Dict,
    Discrete as Discrete,
    MultiBinary as MultiBinary,
    MultiDiscrete as MultiDiscrete,
    Tuple as Tuple,
)
from .storage.saved import load_policy as load_policy
from .trajectories import rollout as rollout

__version__: str
