"""The public names are promised for good, so a line of `public_names.txt` may grow, but not go.

After adding a name or an argument, run `python tests/test_public_names.py` to write the list again.
"""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pullback as pb
from pullback._base.habits import Absent

LIST = Path(__file__).with_name("public_names.txt")
MODULES = "nn optim data train random linalg fft graph plan onnx models config distributed".split()  # noqa: SIM905


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("pullback")


def arguments(value):
    """The names, order and kinds of the arguments, and which have defaults."""
    if not (callable(value) and is_ours(value)):
        return ""
    if inspect.isclass(value) and not is_ours(value.__init__):
        return ""
    signature = inspect.signature(value)
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def members(kind):
    """Those that the class adds, leaving out what a public base class lists."""
    for base in kind.__mro__:
        if base is not kind and (not is_ours(base) or base in public().values()):
            return
        for name, value in vars(base).items():
            if (not name.startswith("_") or name == "__call__") and type(value) is not Absent:
                yield name, value


def public():
    modules = [pb, *(importlib.import_module(f"pullback.{name}") for name in MODULES)]
    return {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}


def surface():
    lines = {}
    for name, value in public().items():
        lines[name] = arguments(value)
        for member, inner in members(value) if inspect.isclass(value) else ():
            lines.setdefault(f"{name}.{member}", arguments(inner) * inspect.isfunction(inner))
    return [name + lines[name] for name in sorted(lines)]


def test_the_public_names_and_their_arguments_are_those_listed():
    assert surface() == LIST.read_text().splitlines()


def test_no_other_module_looks_public():
    found = [each.name for each in pkgutil.walk_packages(pb.__path__, "pullback.")]
    assert {name for name in found if "._" not in name} == {f"pullback.{x}" for x in MODULES}


def test_completion_offers_every_module_but_importing_loads_no_heavy_library():
    script = "import sys, pullback; print(*dir(pullback)); print(*sys.modules)"
    offered, loaded = subprocess.check_output(
        [sys.executable, "-c", script], text=True
    ).splitlines()
    assert {name for name in offered.split() if name[0] != "_"} == {
        name for name in [*pb.__all__, *MODULES] if name[0] != "_"
    }
    heavy = {"duckdb", "fsspec", "jax", "llvmlite", "matplotlib", "onnx", "PIL", "rich", "typer"}
    assert not heavy & set(loaded.split())


def test_a_missing_extra_names_the_command_and_the_users_line():
    script = "import sys\nsys.modules['onnx'] = None\nimport pullback.onnx"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "at <string>:3" in printed and 'pip install "onnx>=' in printed


if __name__ == "__main__":
    LIST.write_text("\n".join(surface()) + "\n")
