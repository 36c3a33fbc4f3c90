"""The settings of an actor's and a critic's networks, and of their optimiser."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl_gpu.agents.base import Agent, Memory, Spec, State
from jaxrl_gpu.agents.parts.optimizers import Optimizer, adam
from jaxrl_gpu.errors import CannotLearn, UsageError, check_int, choose
from jaxrl_gpu.networks import MLP, Activation, ConvEncoder, Network, View
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import is_privileged
from jaxrl_gpu.support.trees import Shapes, Tree, by_name


class ActorCritic(Agent[State, Memory]):
    """A base for agents, which builds their networks from the usual settings."""

    optimizer: Optimizer = adam
    """From the learning rate to an optax transformation, such as `optax.adamw`."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """The layers of the actor."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """The layers of a critic. None: as the actor's."""
    activation: Activation = "relu"
    """The hidden layers' nonlinearity."""
    residual_blocks: int = 0
    """After the hidden layers, so many blocks of LayerNorm and two layers, at the same width."""
    bfloat16: bool = False
    """The hidden layers multiply in bfloat16. Weights, outputs and physics stay float32."""
    actor_keys: tuple[str, ...] | None = None
    """The entries of a dict observation that the actor sees. None: all but critic and privileged*."""
    critic_keys: tuple[str, ...] | None = None
    """The entries that the critic sees. None: all."""
    encoder: nn.Module | None = None
    """From observations to features, such as a `ConvEncoder`. Each network has its own copy."""
    actor_network: nn.Module | None = None
    """From features to features, in place of the actor's hidden layers."""
    critic_network: nn.Module | None = None
    """Likewise for the critic."""

    def make_actor(self, spec: Spec, outputs: int) -> Network:
        """A Flax module over `(obs, extra=None)`, whose outputs start near 0."""
        head = self._head(self.actor_network, self.hidden_sizes, outputs, output_scale=0.01)
        return Network(self.actor_view(spec), self.encoder, self.actor_network, head)

    def make_critic(self, layer_norm: bool = False) -> Network:
        """A Flax module over `(obs, extra=None)`, with one output, which starts at exactly 0.

        Before the first reward, random values would be all that the actor has to learn from.
        """
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        head = self._head(self.critic_network, sizes, 1, layer_norm=layer_norm, output_scale=0.0)
        view = View(self.critic_keys, privileged=True)
        return Network(view, self.encoder, self.critic_network, head)

    def _head(
        self, own: nn.Module | None, sizes: tuple[int, ...], outputs: int, **options: Any
    ) -> nn.Module:
        """After a network of the user's `own`, only the output layer."""
        sizes, blocks = (sizes, self.residual_blocks) if own is None else ((), 0)
        return MLP(
            sizes,
            outputs,
            self.activation,
            bfloat16=self.bfloat16,
            residual_blocks=blocks,
            **options,
        )

    def make_normalizer(self, spec: Spec) -> Normalizer:
        """For the observations. An encoder of your own gets integers as they are, to scale or embed."""
        as_floats = type(self.encoder) in (type(None), ConvEncoder)
        integers = as_floats or spec.older_inputs
        created = Normalizer.create(spec.obs, uint8=as_floats, integers=integers)
        # Counted apart, an actor's entries can come from another run while the critic's are new.
        return created._replace(count=jax.tree.map(lambda _: jnp.zeros((), jnp.float32), spec.obs))

    def actor_view(self, spec: Spec) -> View:
        return View(self.seen_by_actor(spec), privileged=spec.older_inputs)

    def actor_inputs(self, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes of the arrays that the actor reads, by name."""
        return by_name(self.actor_view(spec).of(spec.obs))

    def actor_statistics(self, spec: Spec, fresh: Normalizer, trained: Normalizer) -> Normalizer:
        """Those of `trained` for what the actor reads, and `fresh` ones for the rest."""

        def merged(own: Tree, theirs: Tree) -> Tree:
            arrays = by_name(own) | {k: by_name(theirs)[k] for k in self.actor_inputs(spec)}
            return jax.tree.unflatten(jax.tree.structure(own), arrays.values())

        return Normalizer(*map(merged, fresh, trained))

    def seen_by_actor(self, spec: Spec) -> tuple[str, ...] | None:
        """The actor's entries of a dict observation, or None for any other observation."""
        if self.actor_keys is not None or not isinstance(spec.obs, Mapping):
            return self.actor_keys
        return tuple(name for name in spec.obs if not is_privileged(name)) or None

    def check(self, spec: Spec) -> None:
        _check_optimizer(self.optimizer)
        _check_sizes("hidden_sizes", self.hidden_sizes)
        check_int("residual_blocks", self.residual_blocks, 0, most=1000)
        if self.critic_hidden_sizes is not None:
            _check_sizes("critic_hidden_sizes", self.critic_hidden_sizes)
        for name in ("actor_keys", "critic_keys"):
            if getattr(self, name) is not None:
                _check_keys(name, getattr(self, name), spec.obs)
        if not self.actor_inputs(spec):
            raise CannotLearn(
                f"Every entry of the observation is privileged ({', '.join(by_name(spec.obs))}), so "
                "the actor would see nothing. Rename what it may see, or name that in actor_keys."
            )
        for name in ("encoder", "actor_network", "critic_network"):
            _check_module(name, getattr(self, name))


def _check_optimizer(optimizer: object) -> None:
    if not (callable(optimizer) and isinstance(optimizer(1.0), optax.GradientTransformation)):
        raise UsageError(
            "optimizer must be a function from the learning rate to an optax transformation. Write "
            "optax.adamw or functools.partial(optax.adamw, weight_decay=0.01), and do not call it."
        )


def _check_sizes(name: str, sizes: object) -> None:
    if not isinstance(sizes, tuple):
        raise UsageError(f"{name} must be a tuple such as (64, 64), not {sizes!r}.")
    if len(sizes) > 1000:
        raise UsageError(f"{name} has {len(sizes):,} layers, and can have 1,000. Remove some.")
    for size in sizes:
        check_int(f"Each of {name}", size)


def _check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module | None):
        raise UsageError(f"{name} must be an instance of a flax.linen.Module: {module!r}.")
    try:
        hash(module)
    except TypeError:
        raise UsageError(f"{name} must be hashable. Give it tuples, not lists.") from None


def _check_keys(name: str, keys: tuple[str, ...], obs: Shapes) -> None:
    if not isinstance(obs, Mapping):
        raise UsageError(f"{name} is set, but the observation is not a dict. Leave it at None.")
    if isinstance(keys, str) or not keys:
        raise UsageError(f"{name} must be a tuple of some of {tuple(obs)}, not {keys!r}.")
    for key in keys:
        if key not in obs:
            meant = choose(f"observation key in {name}", key, obs)
            raise UsageError(f"{name} has '{key}', which the observation spells '{meant}'.")
