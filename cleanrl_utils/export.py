"""Write a run's greedy policy as an ONNX file. This executes the run's script, so use it only on folders you trust.

python -m cleanrl_utils.export runs/NAME --out policy.onnx
"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from cleanrl_utils import cli
from cleanrl_utils.harness.errors import UserError, import_extra, require
from cleanrl_utils.harness.files import write_atomically
from cleanrl_utils.loading import LoadedAgent, load_agent, sample_observations

BATCHES = (1, 100)  # that the file is checked on


def examples(agent: LoadedAgent, count: int) -> tuple[Any, Any]:
    """Observations and memories, drawn at random."""
    rng = np.random.default_rng(count)

    def tame(x: np.ndarray) -> np.ndarray:
        """A bound that stands for infinity gives numbers that overflow."""
        own = np.where(np.abs(x) > 1e6, rng.normal(size=x.shape), x) if x.dtype.kind == "f" else x
        return own.astype(jax.dtypes.canonicalize_dtype(x.dtype))

    blank = agent.player.blank_memory(count) if agent.player.blank_memory else None
    memory = jax.tree.map(lambda x: rng.uniform(-1, 1, x.shape).astype(x.dtype), blank)
    return jax.tree.map(tame, sample_observations(agent.observation_space, count)), memory


def names_of(stem: str, tree: Any) -> list[str]:
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree)]
    return [f"{stem}.{path}" if path else stem for path in paths]


def greedy_step(agent: LoadedAgent, obs: Any, memory: Any) -> tuple[Any, Any]:
    return agent.decide(agent.state, obs, jax.random.PRNGKey(0), memory)


def pad_by_joining(x: Any, widths: Any, plain: Callable = jnp.pad, **options: Any) -> Any:
    """`jnp.pad`, which jax2onnx 0.17 cannot convert for a batch of any length."""
    if options:
        return plain(x, widths, **options)
    for axis, sides in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        before, after = (np.zeros((*x.shape[:axis], side, *x.shape[axis + 1 :]), x.dtype) for side in sides)
        x = jnp.concatenate([part for part in (before, x, after) if part.size], axis)
    return x


def for_any_batch(agent: LoadedAgent) -> Callable:
    """`greedy_step` on flat lists of arrays. Scripts use the batch's length, so it is traced for one and mapped."""

    def folded(obs: Any, memory: Any) -> Any:
        with jax.ensure_compile_time_eval():  # The random numbers, which a greedy policy ignores, become constants.
            return greedy_step(agent, obs, memory)

    no_cpu_tricks = mock.patch.object(jax, "default_backend", lambda: "onnx")
    with no_cpu_tricks, mock.patch.object(jnp, "pad", pad_by_joining):
        for_one = jaxpr_as_fun(jax.make_jaxpr(folded)(*examples(agent, 1)))
    return jax.vmap(lambda *inputs: [y[0] for y in for_one(*(x[None] for x in inputs))])


def convert(agent: LoadedAgent) -> bytes:
    converter = import_extra("jax2onnx", "onnx", "jax2onnx onnxruntime")
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of what `check` shows to be harmless.
    obs, memory = examples(agent, 1)
    inputs = [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in jax.tree.leaves((obs, memory))]
    names = {
        "input_names": names_of("obs", obs) + names_of("memory", memory),
        "output_names": ["action", *names_of("next_memory", memory)],
    }
    function = for_any_batch(agent)
    try:
        return converter.to_onnx(function, inputs, model_name="policy", **names).SerializeToString()
    except Exception as error:  # It has many kinds.
        reason, _, _ = str(error).partition("\n")
        raise UserError(f"jax2onnx cannot convert this policy: {type(error).__name__}: {reason}") from error


def check(agent: LoadedAgent, model: bytes) -> Any:
    """ONNX Runtime's session, which must act as JAX does."""
    runtime = import_extra("onnxruntime", "onnx", "jax2onnx onnxruntime")
    runtime.set_default_logger_severity(3)  # errors alone
    agreeing: list[bool] = []
    for count in BATCHES:
        inputs = examples(agent, count)
        expected = jax.tree.leaves(jax.jit(partial(greedy_step, agent))(*inputs))
        try:
            session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
            names = [given.name for given in session.get_inputs()]
            found = session.run(None, dict(zip(names, jax.tree.leaves(inputs), strict=True)))
        except Exception as error:
            raise UserError(f"ONNX Runtime cannot run the converted policy: {error}") from error
        require([x.shape for x in found] == [x.shape for x in expected], "the converted policy gives other shapes")
        close = [
            np.isclose(x, y, rtol=1e-3, atol=1e-4).reshape(count, -1) for x, y in zip(found, expected, strict=True)
        ]
        agreeing += [bool(row.all()) for row in np.hstack(close)]
    wrong = agreeing.count(False)
    # Rounding may tip one near tie between two actions.
    require(wrong <= 1, f"the converted policy differs from JAX's on {wrong} of {len(agreeing)} observations")
    print(f"ONNX Runtime agrees with JAX on {len(agreeing) - wrong} of {len(agreeing)} random observations.")
    return session


def main(argv: list[str]) -> int:
    parser = cli.new_parser("export", __doc__)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="one run's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new file to write")
    parser.add_argument("--checkpoint", default="latest", metavar="WHICH", help="latest, best or a step (latest)")
    parser.add_argument("--script", type=Path, metavar="FILE", help="what builds the agent (the run's script.py)")
    args = parser.parse_args(cli.respell(argv))
    require(not args.out.exists(), f"{args.out} exists already: delete it, or choose another --out")
    with jax.default_matmul_precision("highest"):  # or a GPU would fail the check
        agent = load_agent(args.run_dir, args.checkpoint, greedy=True, script_path=args.script)
        model = convert(agent)
        session = check(agent, model)
    write_atomically(args.out, model)
    print(f"Wrote {args.out}")
    for role, ends in [("input", session.get_inputs()), ("output", session.get_outputs())]:
        for end in ends:
            print(f"  {role} {end.name}: {end.type}, {end.shape}")
    return 0


if __name__ == "__main__":
    cli.run(main)
