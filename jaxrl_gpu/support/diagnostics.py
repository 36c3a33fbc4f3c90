"""Messages for the usual mistakes in a user's own JAX code: which line it is, and what to write."""

import contextlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxrl_gpu.errors import UsageError

_LIBRARIES = {"jaxrl_gpu", "jax", "jaxlib", "numpy", "scipy", "flax", "optax", "chex", "mujoco"}
_TRACER_ERRORS = jax.errors.JAXTypeError, jax.errors.JAXIndexError
_PYTHON_ERRORS = TypeError, ValueError, AttributeError, NameError, LookupError, ZeroDivisionError

_ADVICE = {
    jax.errors.TracerBoolConversionError: "Write jnp.where(condition, a, b) in place of if; "
    "(a) & (b), (a) | (b) and ~(a) in place of and, or and not; jnp.minimum and jnp.maximum in "
    "place of min and max; and jax.lax.while_loop in place of while.",
    jax.errors.UnexpectedTracerError: "A traced value was kept from an earlier call, such as in an "
    "attribute or a global. Keep it in the state.",
    jax.errors.TracerArrayConversionError: "Write jnp (jax.numpy) in place of np. To index a NumPy "
    "array, write jnp.asarray(table)[index].",
    jax.errors.TracerIntegerConversionError: "To index a list, write jnp.asarray(items)[index]. To "
    "loop, write jax.lax.fori_loop(0, count, body, start).",
    jax.errors.NonConcreteBooleanIndexError: "Shapes are fixed, so write jnp.where(mask, x, 0) in "
    "place of x[mask].",
    Exception: "Keep it an array: leave out float(), int() and .item(), and write jnp in place of "
    "math. A shape must not depend on it.",
}
"""What to write, by the type of JAX's error. The first that matches applies."""


def is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def place(file: str, line: int) -> str:
    """A line's location and text, in brackets. A notebook's cell is named as in its tracebacks."""
    code = linecache.getline(file, line).strip()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f" ({' '.join(cell) if cell else file}, line {line}{': ' * bool(code)}{code})"


def raised_at(error: BaseException) -> str:
    """The `place` of the user's innermost line in the traceback, if there is one."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        code = frame.f_code
        generated = (code.co_filename, code.co_name) == ("<string>", "__init__")  # by a dataclass
        if is_users(frame.f_globals.get("__name__")) and not generated:
            return place(code.co_filename, line)
    return ""


def defined_at(thing: Callable[..., object]) -> str:
    """The `place` of the first line of a user's function or class, if that is known."""
    thing = inspect.unwrap(getattr(thing, "func", thing))
    if not is_users(getattr(thing, "__module__", "jaxrl_gpu")):
        return ""
    if code := getattr(thing, "__code__", None):
        return place(code.co_filename, code.co_firstlineno)
    try:
        return place(inspect.getfile(thing), inspect.getsourcelines(thing)[1])
    except (OSError, TypeError, SyntaxError):
        return ""


@contextlib.contextmanager
def explained(subject: str) -> Iterator[None]:
    """Turns an error in tracing a user's code into a `UsageError`, with the first as its cause."""
    try:
        yield
    except UsageError:
        raise
    except _TRACER_ERRORS as error:
        advice = next(text for kind, text in _ADVICE.items() if isinstance(error, kind))
        message = f"{subject} uses a traced value in Python or NumPy{raised_at(error)}. {advice}"
        raise UsageError(message) from error
    except _PYTHON_ERRORS as error:
        if is_users(type(error).__module__) or not raised_at(error):
            raise  # the user's own exception, which they may catch, or no mistake of theirs
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"{subject} raised {type(error).__name__}{raised_at(error)}: {cause}."
        raise UsageError(message) from error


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
    """A message that names the abstract methods that `cls` lacks, or "" if there are none."""
    names = sorted(getattr(cls, "__abstractmethods__", ()))
    sentences = [f"{cls.__name__} lacks {' and '.join(names)}{defined_at(cls)}."] if names else []
    for name in names:
        method = getattr(cls, name)
        arguments = ", ".join(inspect.signature(method).parameters) if callable(method) else "self"
        summary = (inspect.getdoc(method) or "").partition("\n")[0]
        sentences.append(f"Write def {name}({arguments}). {summary}".strip())
    return " ".join(sentences)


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
    """Refuses a leaf that is no array or number in `tree`, which `function` returned."""
    for keys, leaf in jax.tree.leaves_with_path(tree):
        convertible = isinstance(leaf, int | float | complex | range) or hasattr(leaf, "__array__")
        if not convertible or isinstance(leaf, str):
            raise UsageError(
                f"{what}{jax.tree_util.keystr(keys)} is a {type(leaf).__name__}"
                f"{defined_at(function)}. Write arrays or numbers, alone or in a dict, a tuple or a "
                "NamedTuple."
            )
