"""Messages for the usual mistakes in a user's own JAX code: which line it is, and what to write."""

import ast
import contextlib
import inspect
import linecache
import re
import sys
import textwrap
import tokenize
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import jax

from jaxrl_gpu.errors import UsageError

_LIBRARIES = {"jaxrl_gpu", "jax", "jaxlib", "numpy", "scipy", "flax", "optax", "chex", "mujoco"}
_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError
_SLIPS = TypeError, ValueError, AttributeError, NameError, LookupError, ZeroDivisionError

_BRANCHES = {
    r"\bwhile\b": "Write jax.lax.while_loop(condition, body, start) in place of while.",
    r"\bassert\b": "Remove the assert: the value is not known yet when Python runs this line.",
    r"\b(if|elif)\b": "Write jnp.where(condition, a, b) in place of if, and &, | and ~ in place of "
    "and, or and not.",
    r"\b(and|or|not)\b|<.*<": "Write (a) & (b), (a) | (b) and ~(a) in place of and, or and not.",
    r"(?<![.\w])(min|max)\(": "Write jnp.minimum and jnp.maximum in place of min and max.",
    "": "Keep it an array: write jnp.where(condition, a, b), or jnp.any(x) and jnp.all(x).",
}
"""What to write, by what the line that asks for a Python bool holds."""
_MENDS = {
    jax.errors.TracerArrayConversionError: "Write jnp (jax.numpy) in place of np. To index a NumPy "
    "array, write jnp.asarray(table)[index].",
    jax.errors.TracerIntegerConversionError: "To index a list, write jnp.asarray(items)[index]. To "
    "loop, write jax.lax.fori_loop(0, count, body, start).",
    jax.errors.NonConcreteBooleanIndexError: "Shapes are fixed, so write jnp.where(mask, x, 0) in "
    "place of x[mask].",
}
_CONVERSION = (
    "Keep it an array: leave out float(), int() and .item(), and write jnp in place of math. A shape "
    "must not depend on it."
)


def is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def place(file: str, line: int) -> str:
    """To follow what is wrong. A notebook's cell has the name that its tracebacks give it."""
    code = linecache.getline(file, line).strip()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f" ({' '.join(cell) if cell else file}, line {line}{': ' * bool(code)}{code})"


def is_users_frame(frame: FrameType) -> bool:
    generated = frame.f_code.co_filename == "<string>" and frame.f_code.co_name == "__init__"
    return is_users(frame.f_globals.get("__name__")) and not generated  # as by a dataclass


def _last_own_line(error: BaseException) -> tuple[str, int] | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [(frame.f_code.co_filename, line) for frame, line in frames if is_users_frame(frame)]
    return lines[-1] if lines else None


def raised_at(error: BaseException) -> str:
    """The innermost line of the user's that led to `error`, if there is one."""
    line = _last_own_line(error)
    return place(*line) if line else ""


def parsed(thing: Callable[..., object]) -> tuple[str, ast.stmt] | None:
    """The file and the syntax of a user's function or class, with the file's own line numbers."""
    thing = inspect.unwrap(getattr(thing, "func", thing))
    if not is_users(getattr(thing, "__module__", "jaxrl_gpu")):
        return None
    try:
        lines, first = inspect.getsourcelines(thing)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):
        return None
    return inspect.getfile(thing), ast.increment_lineno(tree, first - 1).body[0]


def defined_at(thing: Callable[..., object]) -> str:
    found = parsed(thing)
    return place(found[0], found[1].lineno) if found else ""


def returned_at(function: Callable[..., object]) -> str:
    """Its last `return`, or its first line if it has none."""
    if not (found := parsed(function)):
        return ""
    file, tree = found
    returns = [node.lineno for node in ast.walk(tree) if isinstance(node, ast.Return)]
    return place(file, max(returns, default=tree.lineno))


@contextlib.contextmanager
def explained(subject: str) -> Iterator[None]:
    """Around the tracing of a user's code. The first error stays as the cause, with its traceback."""
    try:
        yield
    except UsageError:
        raise
    except _TRACER_ERRORS as error:
        message = f"{subject} uses a traced value in Python or NumPy{raised_at(error)}."
        raise UsageError(f"{message} {_mend(error)}") from error
    except _SLIPS as error:
        if is_users(type(error).__module__) or not raised_at(error):
            raise  # a kind that the user may be waiting for, or no mistake of theirs
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        mend = " Make the shapes agree: print(x.shape) there shows them." * ("shapes" in cause)
        message = f"{subject} raised {type(error).__name__}{raised_at(error)}: {cause}.{mend}"
        raise UsageError(message) from error


def _mend(error: BaseException) -> str:
    if isinstance(error, jax.errors.TracerBoolConversionError):
        line = _last_own_line(error)
        code = linecache.getline(*line).partition("#")[0] if line else ""
        return next(mend for pattern, mend in _BRANCHES.items() if re.search(pattern, code))
    return next((mend for kind, mend in _MENDS.items() if isinstance(error, kind)), _CONVERSION)


def require_arguments(owner: str, method: Callable[..., object], names: Sequence[str]) -> None:
    try:
        inspect.signature(method).bind(*names)
    except TypeError:
        name = getattr(method, "__name__", "it")
        raise UsageError(
            f"{owner}.{name} takes the wrong arguments{defined_at(method)}. Write "
            f"def {name}(self, {', '.join(names)})."
        ) from None
    except ValueError:  # compiled code has no signature
        pass


def missing_methods(cls: type) -> str:
    """What to write in a class that is still abstract, and otherwise nothing."""
    names = sorted(getattr(cls, "__abstractmethods__", ()))
    mends = []
    for name in names:
        method = getattr(cls, name)
        arguments = ", ".join(inspect.signature(method).parameters) if callable(method) else "self"
        summary = (inspect.getdoc(method) or "").partition("\n")[0]
        mends.append(f"Write def {name}({arguments}). {summary}".strip())
    lack = f"{cls.__name__} lacks {' and '.join(names)}{defined_at(cls)}."
    return " ".join([lack, *mends]) if names else ""


def difference(first: object, second: object) -> tuple[str, str, str] | None:
    """The first array in which two trees differ: its name, and what it is in each."""

    def described(tree: object) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(p): f"{leaf.dtype}{list(leaf.shape)}" for p, leaf in leaves}

    before, after = described(first), described(second)
    for name in before | after:
        if before.get(name) != after.get(name):
            return name, before.get(name, "missing"), after.get(name, "missing")
    return None


def require_arrays(what: str, tree: object, function: Callable[..., object]) -> None:
    """`tree` is part of what `function` returned."""
    for keys, leaf in jax.tree.leaves_with_path(tree):
        convertible = isinstance(leaf, int | float | complex | range) or hasattr(leaf, "__array__")
        if not convertible or isinstance(leaf, str):
            raise UsageError(
                f"{what}{jax.tree_util.keystr(keys)} is a {type(leaf).__name__}"
                f"{returned_at(function)}. Write arrays or numbers, alone or in a dict, a tuple or a "
                "NamedTuple."
            )
