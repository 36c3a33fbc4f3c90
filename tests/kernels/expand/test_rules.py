import functools
import gc

import jax
import numpy as np
import pytest
from jax import lax, random
from jax._src import hijax
from jax._src.lax import lax as private_lax
from jax.extend import core

from jaxrl_gpu.kernels.backends.platforms import default_platform
from jaxrl_gpu.kernels.expand.expander import RULES
from tests.kernels import cases
from tests.kernels.cases import CASES
from tests.kernels.compare import assert_matches_vmap, assert_same, normal, on_kernel, on_xla


@functools.cache
def _expected(name, platform):
    function, make_args = CASES[name]
    return on_xla(function, *make_args())


@pytest.mark.parametrize("name", CASES)
def test_rules_match_jax(name, back_end):
    function, make_args = CASES[name]
    assert_same(on_kernel(function, *make_args()), _expected(name, default_platform()))


def test_64_bit_types_match_jax(back_end):
    def function(a, b, i, j, key):
        draws = random.key(i), random.bits(key, (2,), "uint64"), random.uniform(key)
        integers = cases.integer_arithmetic(i, j), lax.div(i.view("uint64"), j.view("uint64"))
        return cases.named("add div rem max pow", a, b), cases.transcendental(a, b), integers, draws

    with jax.enable_x64():
        i, j = cases.pairs(cases.edges("int64"), "int64")
        a, b = (values[-len(i) :] for values in cases.pairs(cases.FLOATS, "float64"))
        keys = random.split(random.key(0), len(i))
        assert_matches_vmap(function, a, b, i, j, keys, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize(
    "name",
    [
        "transcendental",
        "int8",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("floats", "int32", "uint32")),
    ],
)
def test_folding_constants_gives_what_the_kernel_computes(name, device):
    function, make_args = CASES[name]
    a, b = make_args()
    if a.dtype.kind == "f":  # a constant zero is allowed to hide NaN
        a, b = a[(a != 0) & (b != 0)], b[(a != 0) & (b != 0)]
    _, folded = on_kernel(lambda x: (-x, jax.vmap(function)(a, b)), normal(1))
    assert_same(jax.tree.map(lambda x: np.asarray(x)[0], folded), on_kernel(function, a, b))


def _existing():
    return {a.name: a for a in gc.get_objects() if issubclass(type(a), core.Primitive)}


class _Triple(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, a):
        return 3 * a


def internals(a):
    """Primitives that JAX's transformations insert, and that no public function produces."""
    a = _Triple(jax.typeof(a))(a)
    existing = _existing()
    parameter = "jaxpr" if "closed_call" in existing else "call_jaxpr"
    (a,) = existing["eval_jaxpr"].bind(a, **{parameter: jax.make_jaxpr(lambda a: a + 1)(a)})
    return a, private_lax.empty2(a.dtype, memory_space=jax.memory.Space.Device)


def test_internal_primitives(device):
    assert on_kernel(internals, np.int32([1, 2]))[0].tolist() == [4, 7]


def _primitives(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for inner in core.jaxprs_in_params(eqn.params):
            yield from _primitives(inner)


def test_the_cases_use_every_rule_that_this_jax_can_reach():
    used = set(_primitives(jax.make_jaxpr(internals)(1).jaxpr))
    for function, make_args in CASES.values():
        used.update(_primitives(jax.make_jaxpr(function)(*(a[0] for a in make_args())).jaxpr))
    if "closed_call" in used:  # what older versions of JAX turn eval_jaxpr into
        used.add("eval_jaxpr")
    need_a_mesh = {"pvary", "reshard"}  # child.py uses these
    assert set(_existing()) & set(RULES) <= used | need_a_mesh | {"rows"}  # which is our own
