"""The code in the manual's pages."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def has_nnx():
    """NNX can lag behind the newest JAX, and that of the oldest Flax lacks methods that the manual uses."""
    try:
        from flax import nnx
    except ImportError:
        return False
    return hasattr(nnx.Variable, "get_value")


def missing_packages(block):
    """The packages that a block imports and that are not installed, or are of no use here."""
    if "from flax import nnx" in block and not has_nnx():
        return {"flax.nnx"}
    nodes = list(ast.walk(ast.parse(block)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name for name in (module.partition(".")[0] for module in modules) if not importlib.util.find_spec(name)}
