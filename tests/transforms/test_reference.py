"""Every transform against numbers that MushroomRL and MetaBox computed, in float32 and float64."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreplay as jxr

CASES = json.loads((pathlib.Path(__file__).parents[1] / "data" / "transforms.json").read_text())["cases"]


def scan(step, state, inputs, length=None):
    return jax.jit(lambda state, inputs: jax.lax.scan(step, state, inputs, length))(state, inputs)


def parameter(config, inputs):
    settings = {name: value for name, value in config.items() if name not in ("type", "size")}
    settings["shape"] = () if inputs["index"] is None else config["size"]
    index = () if inputs["index"] is None else tuple(np.array(inputs["index"]).T)
    counted = {"constant": jxr.Parameter, "linear": jxr.LinearParameter, "decay": jxr.DecayParameter}
    if config["type"] in counted:
        subject, extra = counted[config["type"]](**settings), {}
    else:
        subject = jxr.VarianceParameter(increasing="increasing" in config["type"], **settings)
        extra = {"target": np.array(inputs["targets"]), "factor": np.array(inputs["factors"])}
    _, values = scan(lambda s, x: subject.step(s, x[0], **x[1]), subject.init(), (index, extra), inputs["steps"])
    return {"values": values}


def optimizer(config, inputs):
    settings = {name: value for name, value in config.items() if name != "type"}
    subject = getattr(jxr, f"{config['type']}_optimizer")(**settings)

    def step(carry, grads):
        updates, state = subject.update(grads[0], carry[1], carry[0], natural_grads=grads[1])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    params, natural = np.array(inputs["params"]), inputs["natural_grads"]
    grads = np.array(inputs["grads"]), natural and np.array(natural)
    return {"params": scan(step, (params, subject.init(params)), grads)[1]}


def clip_grad_norms(config, inputs):
    groups = [[np.array(leaf) for leaf in group] for group in inputs["groups"]]
    return vars(jxr.clip_grad_norms(groups, float(config["max_norm"])))


def running(subject, config, inputs, reads=("mean",)):
    def step(state, x):
        state = subject.update(state, x)
        return state, {name: getattr(subject, name)(state) for name in reads}

    first = np.array(config.get("init_value") or np.zeros(config["shape"]))
    return scan(step, subject.init(first), np.array(inputs["values"]))[1]


def running_standardization(config, inputs):
    return running(jxr.RunningStandardization(min_rate=config["alpha"]), config, inputs, ("mean", "std"))


def running_exp_average(config, inputs):
    return running(jxr.RunningExpWeightedAverage(config["alpha"]), config, inputs)


def running_window(config, inputs):
    return running(jxr.RunningAveragedWindow(config["window_size"]), config, inputs)


def normalized(subject, config, inputs):
    state = subject.init(np.zeros(config["shape"]))
    for x in inputs["updates"]:
        state = subject.update(state, np.array(x))
    return {"outputs": subject.normalize(state, np.array(inputs["queries"]))}


def standardization(config, inputs):
    return normalized(jxr.StandardNormalizer(clip=config["clip_obs"], min_rate=config["alpha"]), config, inputs)


def minmax(config, inputs):
    space = jxr.Box(np.array(config["low"], float), np.array(config["high"], float), dtype=float)
    subject = jxr.MinMaxNormalizer(space, clip=config["clip_obs"], min_rate=config["alpha"])
    return normalized(subject, config, inputs)


def trace(config, inputs):
    subject = jxr.EligibilityTrace(config["shape"], config["type"])
    table = subject.init()
    for visit in inputs["visits"]:
        table = subject.decay(subject.update(table, tuple(visit)), config["decay"])
    return {"table": table}


def flat(nested):
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(nested)])


# Every case runs in float32. The dtype does not depend on the settings, so float64 takes one case of each class.
WIDE = {(case["kind"], case["config"].get("type")): case for case in CASES}.values()


@pytest.mark.parametrize(
    ("case", "x64"),
    [(case, False) for case in CASES] + [pytest.param(case, True, marks=pytest.mark.slow) for case in WIDE],
    indirect=["x64"],
    ids=lambda value: value["kind"] if isinstance(value, dict) else f"x64={value}",
)
def test_matches_the_reference(case, x64):
    results = globals()[case["kind"]](case["config"], case["inputs"])
    tolerance = {"rtol": 1e-7, "atol": 1e-9} if x64 else {"rtol": 1e-4, "atol": 1e-5}
    assert results.keys() == case["expected"].keys()
    for name, expected in case["expected"].items():
        assert flat(results[name]).dtype == (jnp.float64 if x64 else jnp.float32)
        np.testing.assert_allclose(flat(results[name]), flat(expected), **tolerance, err_msg=name)
