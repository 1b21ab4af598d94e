"""Opening a task written in JAX by its id."""

import dataclasses
from contextlib import redirect_stdout
from typing import Any

from cleanrl_utils.harness.errors import UserError, import_extra, require
from cleanrl_utils.harness.simulators.jax.brax import Timing, brax_task, declared_timing
from cleanrl_utils.harness.simulators.jax.gymnax import gymnax_task
from cleanrl_utils.harness.simulators.jax.task import Task
from cleanrl_utils.harness.simulators.makers import call_maker
from cleanrl_utils.harness.system.late_imports import importing_late


def with_options(params: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`params` with those of `kwargs` that are its fields, and the rest of them."""
    own = {field.name: kwargs[field.name] for field in dataclasses.fields(params) if field.name in kwargs}
    for name, value in own.items():
        if type(value) is int and isinstance(getattr(params, name), float):  # JAX may refuse to mix the two.
            own[name] = float(value)
    return dataclasses.replace(params, **own), {name: value for name, value in kwargs.items() if name not in own}


def open_gymnax(name: str, kwargs: dict[str, Any]) -> Task:
    with importing_late("seaborn", "matplotlib.pyplot"):  # They take two seconds, and only drawing needs them.
        gymnax = import_extra("gymnax", "gymnax")
    _, defaults = gymnax.make(name)
    _, options = with_options(defaults, kwargs)
    env, params = gymnax.make(name, **options)
    params, _ = with_options(params, kwargs)
    return gymnax_task(env, params)


def open_craftax(name: str, kwargs: dict[str, Any]) -> Task:
    env = import_extra("craftax.craftax_env", "craftax").make_craftax_env_from_name(name, auto_reset=False)
    params, unknown = with_options(env.default_params, kwargs)
    require(not unknown, f"Craftax's parameters have no {', '.join(unknown)}")
    return gymnax_task(env, params)


def open_brax(name: str, kwargs: dict[str, Any]) -> Task:
    options = dict(kwargs)
    timing = Timing(options.pop("episode_length", 1000), options.pop("action_repeat", 1))
    return brax_task(import_extra("brax.envs", "brax").get_environment(name, **options), timing)


def open_playground(name: str, kwargs: dict[str, Any]) -> Task:
    registry = import_extra("mujoco_playground", "playground").registry
    env = registry.load(name, config_overrides={"impl": "jax"} | kwargs)
    with redirect_stdout(None):  # It would say of most tasks that they have none.
        randomiser = registry.get_domain_randomizer(name)
    return brax_task(env, declared_timing(env), randomiser)


JAX_LIBRARIES = {"gymnax": open_gymnax, "craftax": open_craftax, "brax": open_brax, "playground": open_playground}


def open_own(env_id: str, kwargs: dict[str, Any]) -> Task:
    module, _, function = env_id.partition(":")
    forms = ", ".join(f"{library}/ID" for library in JAX_LIBRARIES)
    require(module and function, f"--env-backend jax takes {forms} or my_module:make, and not {env_id}")
    env = call_maker(env_id, kwargs)
    require(hasattr(env, "action_size") or not hasattr(env, "agents"), f"{env_id} has several agents: use mappo.py")
    if isinstance(env, tuple):
        return gymnax_task(*env)
    require(hasattr(env, "action_size"), f"{env_id} must return gymnax's (env, params), or an environment like Brax's")
    return brax_task(env, declared_timing(env), getattr(env, "domain_randomize", None))


def open_task(env_id: str, kwargs: dict[str, Any]) -> Task:
    library, _, name = env_id.partition("/")
    if library not in JAX_LIBRARIES:
        return open_own(env_id, kwargs)
    try:
        return JAX_LIBRARIES[library](name, kwargs)
    except (KeyError, ValueError, TypeError) as error:  # their ways of refusing an id or an option
        raise UserError(f"{library} cannot make {name} with {kwargs}: {type(error).__name__}: {error}") from error
