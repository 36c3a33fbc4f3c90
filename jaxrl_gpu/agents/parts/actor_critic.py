"""The network and optimiser settings that all built-in agents share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl_gpu.agents.base import Agent, Memory, Spec, State
from jaxrl_gpu.agents.parts.gradients import Optimizer, adam
from jaxrl_gpu.errors import CannotLearn, UsageError, check_int, choose
from jaxrl_gpu.networks import MLP, Activation, ConvEncoder, Network, View
from jaxrl_gpu.normalizer import Normalizer
from jaxrl_gpu.spaces import is_privileged
from jaxrl_gpu.support.trees import Shapes, Tree, by_name


class ActorCritic(Agent[State, Memory]):
    """A base class that builds an actor and a critic from the usual settings."""

    optimizer: Optimizer = adam
    """A function from the learning rate to an optax transformation, such as `optax.adamw`."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Hidden layer sizes of the actor."""
    critic_hidden_sizes: tuple[int, ...] | None = None
    """Hidden layer sizes of the critic. None: the same as the actor's."""
    activation: Activation = "relu"
    """Activation function of the hidden layers."""
    residual_blocks: int = 0
    """Number of pre-LayerNorm residual blocks after the hidden layers, at the last width."""
    bfloat16: bool = False
    """Mixed precision: hidden layers multiply in bfloat16. Weights and outputs stay float32."""
    actor_keys: tuple[str, ...] | None = None
    """Entries of a dict observation that the actor sees. None: all except critic and privileged*."""
    critic_keys: tuple[str, ...] | None = None
    """Entries that the critic sees, for an asymmetric actor-critic. None: all."""
    encoder: nn.Module | None = None
    """Observation encoder, such as a `ConvEncoder`. Each network has its own copy."""
    actor_network: nn.Module | None = None
    """A Flax module that replaces the actor's hidden layers."""
    critic_network: nn.Module | None = None
    """A Flax module that replaces the critic's hidden layers."""

    fixed_by_weights: ClassVar[tuple[str, ...]] = ("activation", "actor_keys", "critic_keys")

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
        self, body: nn.Module | None, sizes: tuple[int, ...], outputs: int, **options: Any
    ) -> nn.Module:
        """The MLP at the end of a network. After a user's `body`, only its output layer."""
        options |= {"bfloat16": self.bfloat16, "activation": self.activation}
        if body is not None:
            return MLP((), outputs, **options)
        return MLP(sizes, outputs, residual_blocks=self.residual_blocks, **options)

    def make_normalizer(self, spec: Spec) -> Normalizer:
        """The observation normaliser. A custom encoder gets integers unchanged, to scale or embed."""
        as_floats = type(self.encoder) in (type(None), ConvEncoder)
        integers = as_floats or spec.older_inputs
        created = Normalizer.create(spec.obs, uint8=as_floats, integers=integers)
        # With a count per array, the actor's statistics can be transferred without the critic's.
        return created._replace(count=jax.tree.map(lambda _: jnp.zeros((), jnp.float32), spec.obs))

    def actor_view(self, spec: Spec) -> View:
        """The part of the observation that the actor reads."""
        keys = self.actor_keys
        if keys is None and isinstance(spec.obs, Mapping):
            keys = tuple(name for name in spec.obs if not is_privileged(name)) or None
        return View(keys, privileged=spec.older_inputs)

    def actor_inputs(self, spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
        return by_name(self.actor_view(spec).of(spec.obs))

    def with_default_actor_keys(self, keys: tuple[str, ...]) -> Self:
        return self.replace(actor_keys=keys) if self.actor_keys is None else self

    def actor_statistics(self, spec: Spec, fresh: Normalizer, trained: Normalizer) -> Normalizer:
        """A normaliser with `trained` statistics for the actor's inputs, and `fresh` ones otherwise."""

        def merged(own: Tree, theirs: Tree) -> Tree:
            arrays = by_name(own) | {k: by_name(theirs)[k] for k in self.actor_inputs(spec)}
            return jax.tree.unflatten(jax.tree.structure(own), arrays.values())

        return Normalizer._make(map(merged, fresh, trained))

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
