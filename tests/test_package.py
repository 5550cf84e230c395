"""The package as a whole: what importing it does, which way its imports point, and what it promises to keep."""

import ast
import dataclasses
import importlib
import importlib.metadata
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreplay as jxr

DATA, SOURCE = Path(__file__).parent / "data", Path(jxr.__file__).parent
PUBLIC = ["jaxreplay", "jaxreplay.plot", "jaxreplay.interop.gymnax", "jaxreplay.interop.gymnasium"]
PUBLIC += ["jaxreplay.interop.brax", "jaxreplay.interop.playground", "jaxreplay.datasets"]
# Each part may import `base`, itself and these. `plot` uses the public names, which count as `__init__`.
MAY_IMPORT = {name: [] for name in ("base", "envs", "returns", "storage", "transforms")}
MAY_IMPORT["items"] = ["storage"]
MAY_IMPORT["samplers"] = ["items", "storage"]
MAY_IMPORT["reading"] = ["items", "returns", "storage"]
MAY_IMPORT["states"] = ["items", "samplers", "storage"]
MAY_IMPORT["writing"] = ["items", "reading", "samplers", "states", "storage"]
MAY_IMPORT["buffers"] = ["items", "reading", "samplers", "states", "storage", "writing"]
MAY_IMPORT["checkpoint"] = ["states", "storage"]
MAY_IMPORT["sharded"] = ["buffers", "reading", "samplers", "states", "storage", "writing"]
MAY_IMPORT["transfer"] = ["buffers", "items", "reading", "samplers", "sharded", "states", "storage", "writing"]
MAY_IMPORT["datasets"] = ["buffers", "interop", "sharded", "states", "storage", "transfer"]
MAY_IMPORT["inspection"] = ["states"]
MAY_IMPORT["host"] = ["buffers", "checkpoint", "reading", "states", "storage", "writing"]
MAY_IMPORT["disk"] = ["buffers", "checkpoint", "host", "states", "storage", "writing"]
MAY_IMPORT["released"] = ["buffers", "checkpoint", "samplers", "states", "storage", "transforms"]
MAY_IMPORT |= {"interop": ["envs", "transforms"], "plot": ["__init__"]}
PARTS = sorted({path.stem for path in SOURCE.glob("[a-z]*")} - {"py"})


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def surface(module):
    """A line for each thing that a program may write. Users never build states or results, nor read a state."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(value):
            yield path + signature(value)
            continue
        is_result = hasattr(value, "replace") and value is not jxr.Transition
        built = not (is_result or inspect.isabstract(value) or issubclass(value, Exception) or name == "GymnasiumStep")
        yield path + signature(value) if built else path
        if value is jxr.AutoResetState:
            yield from (f"{path}.{field}" for field in ("env_state", "obs"))
        if issubclass(value, Exception) or (name.endswith("State") and module is jxr):
            continue
        members = {member: inspect.getattr_static(value, member) for member in dir(value)}
        fields = {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
        fields |= set(re.findall(r"\bself\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(value)))
        for member in sorted(members.keys() | fields):
            if member.startswith("_") and member not in ("__getitem__", "__len__"):
                continue
            is_method = member not in fields and inspect.isfunction(members[member])
            yield f"{path}.{member}{signature(members[member]) if is_method else ''}"


def test_the_public_surface_is_the_promised_one():
    """A line of the file may gain an optional argument, and is never removed. Add only what is meant to stay."""
    found = [line for name in PUBLIC for line in surface(importlib.import_module(name))]
    assert found == (DATA / "public_surface.txt").read_text().splitlines()


def imported_parts(source, package):
    """The parts of jaxreplay that some source imports, in whatever form and at whatever depth."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    seconds = [[*name.split("."), None][1] for name in names if name.split(".")[0] == "jaxreplay"]
    return {second if second in PARTS else "__init__" for second in seconds}


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_one_way(part):
    for file in [*SOURCE.glob(f"{part}.py"), *SOURCE.glob(f"{part}/**/*.py")]:
        package = ".".join(file.parent.relative_to(SOURCE.parent).parts)
        assert imported_parts(file.read_text(), package) <= {part, "base", *MAY_IMPORT[part]}, file


@pytest.mark.parametrize(
    ("source", "part"),
    [
        ("def late():\n    from jaxreplay.buffers.item import ItemBuffer", "buffers"),
        ("import jax, jaxreplay.host.stateful as host", "host"),
        ("from jaxreplay import writing", "writing"),
        ("from ..samplers import tree", "samplers"),
        ("from jaxreplay import Batch", "__init__"),
        ("import jaxreplay", "__init__"),
    ],
)
def test_every_form_of_import_is_seen(source, part):
    assert imported_parts(source, "jaxreplay.storage") == {part}


def test_the_version_is_the_installed_one():
    assert jxr.__version__ == importlib.metadata.version("jaxreplay")


def test_importing_and_constructing_touch_no_device_and_load_nothing_optional():
    program = """
import sys, jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import jaxreplay as jxr
jxr.TransitionBuffer(8, sampler=jxr.Prioritized())
rate = jxr.LinearParameter(1.0, 0.1, 10)
jxr.DecayParameter(1.0, min_value=0.1, max_value=0.5), jxr.VarianceParameter(1.0, increasing=True, window=2)
jxr.RunningStandardization(), jxr.RunningExpWeightedAverage(0.1), jxr.RunningAveragedWindow(2)
hash(jxr.MinMaxNormalizer(jxr.Box(0, [1, 2]))), jxr.Box(0, 255, (2,), "uint8"), jxr.Discrete(2)
jxr.StandardNormalizer(), jxr.RewardNormalizer(0.9), jxr.EpisodeTracker(), jxr.EligibilityTrace(2)
assert "optax" not in sys.modules
jxr.adam_optimizer(rate, maximize=True), jxr.adaptive_optimizer(0.1, maximize=True)
assert not xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"gymnax", "gymnasium", "matplotlib", "orbax", "tqdm", "minari", "h5py"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
