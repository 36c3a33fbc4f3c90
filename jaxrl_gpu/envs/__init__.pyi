from .base import Env as Env, Outcome as Outcome
from .checker import check_env as check_env, check_fused as check_fused
from .drawing.canvas import Canvas as Canvas
from .episodes import Transition as Transition
from .registry import make as make
from .vectorize import Vectorize as Vectorize
