"""Functions that between them use every rule. Each packs many operations into one kernel."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax._src.lax import lax as private_lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.scipy import linalg

from jaxrl_gpu.kernels import fuse
from tests.kernels.compare import normal

FLOATS = [0, -0.0, 0.3, -0.5, 1, -1, 1.5, 2.5, -3, 300.7, 2**31, -5e9, np.inf, -np.inf, np.nan]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
INDICES = [-(2**31), -7, -5, -1, 0, 1, 2, 3, 4, 5, 2**31 - 1]


def pairs(values, dtype):
    return tuple(np.array(list(itertools.product(values, repeat=2)), dtype).T)


def edges(dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    values = {low, low + 1, -7, -1, 0, 1, 2, 5, bits - 1, bits, high // 2 + 2, high - 1, high}
    return sorted(value for value in values if value >= low)


def drawn(values, dtype, *shape):
    return np.random.default_rng(0).choice(np.array(values, dtype), shape)


def named(names, *args):
    return {name: getattr(lax, name)(*args) for name in names.split() if hasattr(lax, name)}


def float_arithmetic(a, b):
    out = named("neg abs sign floor ceil round sqrt rsqrt square is_finite logistic", a)
    out |= named("add sub mul div rem max min pow nextafter lt le gt ge eq ne", a, b)
    out["even"] = lax.round(a, lax.RoundingMethod.TO_NEAREST_EVEN)
    out["clamp"] = lax.clamp(b, a, b + 1), jnp.clip(a, -1, 1), jnp.maximum(np.nan, a)
    out["powers"] = [a**n for n in (-3, 0, 1, 2, 5, -1.0, 3.0, 0.5)]
    out["signs"] = -a * b + -b, a - -b, -a / b, a * -2, a / 3, a / np.inf
    out["convert"] = [a.astype(to) for to in ("bool", *INTEGERS)]
    out["bits"] = lax.bitcast_convert_type(a, f"int{8 * a.itemsize}")
    orders = private_lax.lt_to_p, private_lax.le_to_p, private_lax.eq_to_p
    out["total order"] = [order.bind(a, b) for order in orders]
    return out


def transcendental(a, b):
    out = named("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", a)
    out |= named("exp exp2 expm1 log log2 log1p cbrt erf erfc", a) | named("atan2", a, b)
    return out | (named("erf_inv", a) if a.dtype == np.float32 else {})


def recent(a, b):
    """Primitives that only some versions of JAX have."""
    out = {"sum": jax.grad(lambda a: jnp.tanh(a) * a)(a), **named("fmuladd fma", a, b, b)}
    if hasattr(private_lax, "one_minus_square"):
        out["one_minus_square"] = private_lax.one_minus_square(a)
    if hasattr(lax, "polynomial"):
        out["polynomial"] = lax.polynomial(a, [b, 2 * b, a])
    return out


def integer_arithmetic(a, b):
    out = named("neg sign bitwise_not population_count clz", a)
    out |= named("add sub mul div rem max min lt le gt ge eq ne", a, b)
    out |= named("bitwise_and bitwise_or bitwise_xor", a, b)
    out |= named("shift_left shift_right_logical shift_right_arithmetic", a, b)
    out["python"] = abs(a), a // b, a % b, a**3, a // 3
    out["convert"] = [a.astype(to) for to in ("bool", "float32", "int8", "uint16", "int32")]
    return out


def logic(a, b):
    out = named("bitwise_and bitwise_or bitwise_xor max min lt le gt ge eq ne", a, b)
    both = jnp.stack([a, b, ~a & b])
    out["convert"] = a.astype(jnp.float32), a.astype(jnp.int8), a & True, a | True
    out["reduce"] = both.all(), both.any(), both.max(), both.argmax(), both @ both, both.sort()
    out["select"] = jnp.where(~a, b, a), lax.select_n(a + 1 * b, 5, 6, 7)
    out["scatter"] = both.at[1 * a].min(b), both.at[1 * a].max(b)
    return out


def movement(a):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "x")
    return {
        "reshape": (a.reshape(4, 6), lax.reshape(a, (24,), (2, 0, 1)), a[:1].squeeze(0)),
        "broadcast": lax.broadcast_in_dim(a[0, :, :1], (2, 3, 5), (1, 2)),
        "slice": (lax.slice(a, (0, 1, 0), (2, 3, 4), (1, 1, 3)), a[:, :0], a[::-1, :, ::-2]),
        "transpose": a.transpose(1, 2, 0),
        "join": (jnp.concatenate([a, a[:, :1]], 1), jnp.stack([a[0], a[1]], 1)),
        "part": (jnp.split(a, [1, 1, 3], 2), jnp.unstack(a, axis=1)),
        "tile": jnp.tile(a[0], (2, 1, 2)),
        "pad": lax.pad(a, a[0, 0, 0], [(1, 0, 0), (-1, 2, 1), (0, -2, 2)]),
        "pad a scalar": lax.pad(a[0, 0, 0], 0.0, []),
        "iota": a + lax.broadcasted_iota(a.dtype, a.shape, 1),
        "empty": lax.empty((2,), a.dtype).at[:].set(a[0, 0, :2]),
        "same": [
            jnp.copy(a),
            lax.stop_gradient(a),
            checkpoint_name(a, "a"),
            jax.device_put(a),
            lax.optimization_barrier((a, a[0])),
            lax.with_sharding_constraint(a, jax.NamedSharding(mesh, jax.P())),
        ],
    }


def reading(i, j, a):
    both = jnp.stack([i, j])
    return {
        "slice": lax.dynamic_slice(a, (i, j), (2, 3), allow_negative_indices=False),
        "whole": lax.dynamic_slice(a, (i, 9), (4, 2)),
        "index": (a[i], a[i, j], a[:, both], jnp.arange(7)[i], a[np.array([9, -1, 0])]),
        "narrow": (a[i.astype(jnp.int8)], a[i.astype(jnp.uint32)], a[:, j.astype(jnp.uint8)]),
        "modes": [a.at[both, j].get(mode=mode) for mode in ("clip", "fill")],
        "fill": (jnp.take(jnp.arange(3), both), a.at[np.array([9, 1])].get(mode="fill")),
        "batched": jnp.take_along_axis(a[:2], both[:, None], 1),
        "inner vmap": jax.vmap(lambda row, k: lax.dynamic_slice(row, [k], [2]))(a[:2], both),
    }


def writing(i, j, a):
    both, rows = jnp.stack([i, j]), a[:2] + 1
    kinds = "add", "subtract", "multiply", "min", "max"
    window = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
    return {
        "update": lax.dynamic_update_slice(a, rows[:, :3], (i, j)),
        "set": [a.at[i, j].set(7.0, mode=mode) for mode in ("clip", "drop")],
        "combine": [getattr(a.at[both], kind)(rows) for kind in kinds],
        "constant": a.at[np.array([1, 1, 9]), 1:3].add(a[:3, :2]),
        "apply": a.at[i].apply(jnp.square),
        "window": lax.scatter_add(a, both, rows[:, :2], window, mode="drop"),
        "inner vmap": jax.vmap(lambda row, k: row.at[k].set(3.0))(rows, both),
    }


def reductions(a):
    out = {
        name: [getattr(jnp, name)(a, axis) for axis in (None, 1)]
        for name in ("sum", "prod", "max", "min", "argmax", "argmin")
    }
    out |= named("cumsum cumprod", a, 1) | named("cummax cummin", a, 1, True)
    out["empty"] = named("reduce_sum reduce_prod", a[:0], (0,))
    out["sort"] = jnp.sort(a, 1), jnp.argsort(a.ravel()), lax.sort((a[0], a[1], a[2]), num_keys=2)
    out["top_k"] = lax.top_k(a, 2)
    if a.dtype.kind != "f":
        out |= named("reduce_and reduce_or reduce_xor", a, (1,))
    return out


def linear_algebra(a, b):
    positive, whole = a @ a.T + jnp.eye(3), (9 * a).astype(jnp.int8)
    out = {
        "dot": (a @ b, jnp.einsum("ij,ik->kij", a, b), jnp.outer(b, b), a[:, :0] @ b[:0]),
        "integers": lax.dot(whole, whole, preferred_element_type=jnp.int32),
        "sparse": np.float32([[0, 1, 0], [-1, 0, 2]]) @ a,
        "cholesky": jnp.linalg.cholesky(jnp.stack([positive, 2 * positive])),
        "indefinite": jnp.linalg.cholesky(positive.at[2, 2].set(-1)),
        "cho_solve": linalg.cho_solve(linalg.cho_factor(positive), b[:, 0]),
        "lu": [lax.linalg.lu(matrix) for matrix in (a, b, b.T)],
        "solve": (jnp.linalg.solve(positive, b), jnp.linalg.inv(positive)),
    }
    for flags in itertools.product([False, True], repeat=3):
        left, lower, transposed = flags
        out[f"triangular {flags}"] = lax.linalg.triangular_solve(
            positive + jnp.triu(a, 1),
            b if left else b.T,
            left_side=left,
            lower=lower,
            transpose_a=transposed,
            unit_diagonal=all(flags),
        )
    return out


def random_bits(key, seed):
    return {
        "seed": (random.key(seed), random.PRNGKey(seed)),
        "split": (random.split(key, (2, 2)), random.split(random.key_data(key))),
        "fold_in": (random.fold_in(key, seed), random.fold_in(random.key(3), seed)),
        "clone": random.clone(key),
        "pick": random.split(key, 3)[seed % 3],
        "bits": [random.bits(key, (3,), dtype) for dtype in ("uint8", "uint16", "uint32")],
        "uniform": random.uniform(key, (2, 3)).view(jnp.int32),
        "randint": random.randint(key, (2,), -5, 1000),
        "permutation": random.permutation(key, 5),
        "normal": random.normal(key, (3,)),
    }


def calls(a):
    with_jvp = jax.custom_jvp(lambda a: a * 2)
    with_jvp.defjvps(lambda tangent, result, a: tangent)
    with_vjp = jax.custom_vjp(lambda a: a * 3)
    with_vjp.defvjp(lambda a: (a * 3, None), lambda _, cotangent: (cotangent,))
    with_vmap = custom_vmap(lambda a: a * 4)
    with_vmap.def_vmap(lambda size, batched, a: (a * 4, True))
    return {
        "wrapped": [f(a) for f in (jax.jit(jnp.flip), jax.checkpoint(jnp.sin), with_jvp, with_vjp)],
        "fused": jax.vmap(fuse(jnp.multiply), (0, None))(a, a[:2]),
        "searchsorted": jnp.searchsorted(jnp.sort(a), a[0] + 0.1),
        "custom_vmap": with_vmap(a),
        "platform": lax.platform_dependent(a, cpu=lambda a: a + 1, default=lambda a: a - 1),
        "no rule, but constant": a + lax.lgamma(jnp.float32([1, 2.5, 4])),
    }


def control_flow(n, a):
    def large(a):
        return jnp.sin(abs(jnp.outer(a, jnp.linspace(0, 1, 40)) - 1).mean(1))

    def count_up(limit):
        return lax.while_loop(lambda k: k * k < limit, lambda k: k + 1, 0)

    def step(carry, x):
        return 0.5 * carry + large(carry * 0.01) * 0.1 + x, carry[0]

    def nested(k, total):
        return lax.cond(k % 2 == 0, lambda: total + count_up(k + n), lambda: total - 1)

    xs = jnp.linspace(0, 1, 30) * a[0]
    return {
        "cond": (lax.cond(n > 3, large, jnp.negative, a), lax.cond(True, jnp.abs, large, a)),
        "switch": lax.switch(n, [jnp.abs, large, lambda a: large(a + 1)], a),
        "while": (count_up(n), jax.vmap(count_up)(n * jnp.arange(3))),
        "nested": lax.fori_loop(0, n, nested, 0),
        "moving zeros": lax.fori_loop(0, n, lambda _, v: jnp.roll(v, 1), jnp.eye(4)[0]),
        "short scan": lax.scan(lambda c, x: (c + x, c * x), 1.0, a, reverse=True),
        "empty scan": lax.scan(lambda c, x: (c + x, c), a[0], a[:0]),
        "long scan": [lax.scan(step, a, xs, reverse=reverse) for reverse in (False, True)],
    }


def _indexed():
    return *pairs(INDICES, "int32"), normal(len(INDICES) ** 2, 4, 5)


CASES = {
    "floats": (float_arithmetic, lambda: pairs(FLOATS, "float32")),
    "transcendental": (transcendental, lambda: pairs(FLOATS, "float32")),
    "recent": (recent, lambda: normal(2, 20)),
    **{
        dtype: (integer_arithmetic, lambda dtype=dtype: pairs(edges(dtype), dtype))
        for dtype in ("int8", "uint16", "int32", "uint32")
    },
    "logic": (logic, lambda: pairs([False, True], bool)),
    "movement": (movement, lambda: [normal(5, 2, 3, 4)]),
    "reading": (reading, _indexed),
    "writing": (writing, _indexed),
    "float reductions": (
        reductions,
        lambda: [drawn([*FLOATS[:9] * 3, *FLOATS[-3:]], "float32", 60, 3, 5)],
    ),
    "integer reductions": (reductions, lambda: [drawn(edges("int32"), "int32", 60, 3, 5)]),
    "linear algebra": (linear_algebra, lambda: (normal(9, 3, 3), normal(9, 3, 2))),
    "random": (random_bits, lambda: (random.split(random.key(0), 11), np.int32(INDICES))),
    "calls": (calls, lambda: [normal(5, 3)]),
    "control flow": (control_flow, lambda: (np.arange(-2, 17, dtype="int32"), normal(19, 3))),
}
"""For each name, a function of one instance and a maker of its batch of arguments."""
