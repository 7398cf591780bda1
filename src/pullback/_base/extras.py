"""Saying how to install an extra. The name `pullback` on PyPI is another project's."""

import importlib
import re
from typing import Any

from pullback._base.errors import MissingExtraError


def import_from_extra(extra: str, name: str, purpose: str) -> Any:
    """Import a module at its first use, which keeps `import pullback` light."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {name.partition('.')[0]}, which cannot be imported: {error}.",
            hint=f"Run: {install_command(extra)}",
        ) from None


def install_command(extra: str) -> str:
    """Return a command that names the extra's own packages."""
    from importlib import metadata

    found = next(iter(metadata.distributions(name="pullback")), None)
    parts = [line.partition(";") for line in (found and found.requires) or ()]
    packages = [name for name, _, marker in parts if re.search(f"extra == .{extra}.$", marker)]
    # Without metadata, this is a checkout that was never installed.
    return "pip install " + " ".join(f'"{name.strip()}"' for name in packages or [f".[{extra}]"])
