# isort: skip_file
from .config import Config as Config
from .core.loop import init as init, train_step as train_step, train_steps as train_steps
from .core.policy import Policy as Policy
from .engines.evaluation import evaluate as evaluate
from .envs.base import Env as Env, Outcome as Outcome
from .envs.checker import check_env as check_env, check_fused as check_fused
from .envs.registry import make as make
from .envs.vectorize import Vectorize as Vectorize
from .errors import TrainingError as TrainingError, UsageError as UsageError
from .kernels import FuseWarning as FuseWarning, fuse as fuse
from .spaces import Box as Box, Dict as Dict, Discrete as Discrete, Tuple as Tuple
from .spaces import MultiBinary as MultiBinary, MultiDiscrete as MultiDiscrete
from .storage.config_files import load_config as load_config
from .storage.loading import load_policy as load_policy
from .training.result import Result as Result, load_run as load_run
from .training.rollout import rollout as rollout
from .training.train import train as train

__version__: str
