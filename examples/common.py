"""What the examples share: arguments, a compiled loop with a progress bar, evaluation and a learning curve."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

POINTS = 100  # on the curve and the progress bar


def parser(description, *, name, iterations, envs=()):
    """The arguments of every example. `envs` are the choices for `--env`, the default first."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if envs:
        parser.add_argument("--env", choices=envs, default=envs[0], help="default: %(default)s")
    parser.add_argument("--seeds", type=positive, default=1, help="agents to train at once under vmap")
    parser.add_argument("--seed", type=int, default=0, help="the first of their seeds")
    parser.add_argument("--iterations", type=positive, default=iterations, help="default: %(default)s")
    parser.add_argument("--plot", default=f"{name}.png", help="where the curve goes; default: %(default)s")
    return parser


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def train(init, step, score, args, *shared):
    """Runs `args.iterations` steps of `args.seeds` agents in one compiled loop.

    Args:
        init: `key -> state` of one agent.
        step: `(state, key, iteration, *shared) -> state`.
        score: `state -> scalar`, the agent's recent return.
        args: The parsed arguments.
        shared: Pytrees that all agents read, such as a dataset. Closed over, they would be compiled into the program.

    Returns:
        The final states, the iteration of each point of the curve, and the scores `[points, seeds]`.
    """
    bounds = np.linspace(0, args.iterations, min(POINTS, args.iterations) + 1).astype(np.int32)
    keys = jax.vmap(jax.random.key)(args.seed + jnp.arange(args.seeds))
    init, step, score = jax.vmap(init), jax.vmap(step, (0, 0, None, *[None] * len(shared))), jax.vmap(score)

    def report(done, scores):
        bar.set_postfix_str(f"return {np.mean(scores):.4g}", refresh=False)
        bar.update(int(done))

    @jax.jit
    def run(keys, shared):
        init_keys, step_keys = jax.vmap(jax.random.split, out_axes=1)(keys)

        def iterate(i, states):
            return step(states, jax.vmap(jax.random.fold_in, (0, None))(step_keys, i), i, *shared)

        def stretch(states, span):
            states = jax.lax.fori_loop(*span, iterate, states)
            scores = score(states)
            jax.debug.callback(report, span[1] - span[0], scores)
            return states, scores

        return jax.lax.scan(stretch, init(init_keys), (bounds[:-1], bounds[1:]))

    with tqdm(total=args.iterations, unit="it", disable=jax.process_index() > 0) as bar:
        states, scores = jax.block_until_ready(run(keys, shared))
        jax.effects_barrier()
    return states, bounds[1:], np.asarray(scores)


def evaluate(envs, act, memory, key):
    """The mean return of one episode in each environment of a `GymnaxEnv`.

    `act(memory, obs) -> (memory, action)` is the policy, and `memory` what it carries between steps.
    """

    def step(carry):
        state, memory, key, totals, running = carry
        key, step_key = jax.random.split(key)
        memory, action = act(memory, state.obs)
        state, step = envs.step(state, step_key, action)
        return (
            state,
            memory,
            key,
            totals + running * step.reward,
            running & ~(step.terminated | step.truncated),
        )

    reset_key, key = jax.random.split(key)
    start = envs.reset(reset_key), memory, key, jnp.zeros(envs.num_envs), jnp.ones(envs.num_envs, bool)
    return jax.lax.while_loop(lambda carry: carry[-1].any(), step, start)[3].mean()


def epsilon_greedy(key, q_values, epsilon):
    explore_key, action_key = jax.random.split(key)
    random = jax.random.randint(action_key, q_values.shape[:-1], 0, q_values.shape[-1])
    return jnp.where(jax.random.uniform(explore_key, random.shape) < epsilon, random, q_values.argmax(-1))


def report(args, title, steps, scores, final):
    """Prints each seed's final return, and draws `scores`, `[points, seeds]`, against environment steps."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for seed, (curve, value) in enumerate(zip(np.transpose(scores), final, strict=True), args.seed):
        print(f"seed {seed}: mean return {value:.2f}")
        axes.plot(steps, curve, label=f"seed {seed}")
    axes.set(title=title, xlabel="environment steps", ylabel="return while training")
    axes.legend()
    figure.savefig(args.plot, dpi=120)
    print(f"learning curve: {args.plot}")
