# isort: skip_file
from .actor_critic import ActorCritic as ActorCritic
from .distributions import Categorical as Categorical, Gaussian as Gaussian
from .losses import approximate_kl as approximate_kl, clipped_surrogate as clipped_surrogate
from .losses import clipped_error as clipped_error, squared_error as squared_error
from .off_policy import Metrics as Metrics, Obs as Obs, Params as Params
from .off_policy import OffPolicy as OffPolicy, OffPolicyState as OffPolicyState
from .gradients import adam as adam, clip_gradients as clip_gradients, descend as descend
from .returns import gae as gae, td_target as td_target
from .gradients import minibatches as minibatches
