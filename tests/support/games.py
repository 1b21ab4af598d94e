"""Games of several agents whose right answers are known, with PettingZoo's parallel API."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class SideBySide(ParallelEnv):
    """Each agent plays a Gymnasium environment of its own, given as [id, options, the step after which it joins]."""

    def __init__(self, render_mode=None, **agents):
        self.envs = {name: gym.make(env_id, **options) for name, (env_id, options, _) in agents.items()}
        self.joins = {name: step for name, (*_, step) in agents.items()}
        self.possible_agents = list(agents)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.t, self.agents = 0, []
        observations, _, _, _, infos = self.by_agent(self.join())
        return observations, infos

    def join(self):
        new = [name for name, step in self.joins.items() if step == self.t]
        self.agents += new
        resets = {name: self.envs[name].reset(seed=int(self.rng.integers(2**31))) for name in new}
        return {name: (obs, 0.0, False, False, info) for name, (obs, info) in resets.items()}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.t += 1
        answers = {name: self.envs[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, (_, _, *endings, _) in answers.items() if not any(endings)]
        return self.by_agent(answers | self.join())

    def by_agent(self, answers):
        return tuple({name: answer[i] for name, answer in answers.items()} for i in range(5))


def pair(probe, kwargs):
    """Two agents, each on its own copy of a probe."""
    return SideBySide(red_0=[probe, kwargs, 0], red_1=[probe, kwargs, 0])


class Secret(ParallelEnv):
    """One step, which pays `blind` a secret of -1 or 1. Only the global state shows it, or the other agent."""

    def __init__(self, has_state=True):
        self.has_state = has_state
        self.possible_agents = ["blind", "other"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.secret = np.random.default_rng(seed).choice(np.float32([-1, 1]), 1)
        self.agents = self.possible_agents[:]
        return {"blind": 0 * self.secret, "other": self.secret * (not self.has_state)}, {}

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return self.secret

    def step(self, actions):
        agents, self.agents = self.agents, []
        return {}, {"blind": self.secret[0], "other": 0.0}, dict.fromkeys(agents, True), {}, {}


class Doors(ParallelEnv):
    """Each agent may open only some doors, and is paid for the last of those. Its ids are numbers."""

    def __init__(self, masks="infos"):
        self.masks = masks
        self.possible_agents = [1, 0]

    def observation_space(self, agent):
        count = spaces.Discrete(self.action_space(agent).n)
        parts = {"observation": count, "action_mask": spaces.MultiBinary([count.n])}
        return {"obs": spaces.Dict(parts), "undeclared part": spaces.Dict(observation=count)}.get(self.masks, count)

    def action_space(self, agent):
        return spaces.Discrete(3 + 2 * agent)

    def reset(self, seed=None, options=None):
        rng = np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.last = {agent: rng.integers(self.action_space(agent).n) for agent in self.agents}
        masks = {agent: np.int8(np.arange(self.action_space(agent).n) <= last) for agent, last in self.last.items()}
        if self.masks != "infos":
            return {agent: {"observation": self.last[agent], "action_mask": masks[agent]} for agent in masks}, {}
        return dict(self.last), {agent: {"action_mask": mask} for agent, mask in masks.items()}

    def step(self, actions):
        assert all(actions[agent] <= last for agent, last in self.last.items())
        self.agents = []
        rewards = {agent: float(actions[agent] == last) for agent, last in self.last.items()}
        return {}, rewards, dict.fromkeys(actions, True), {}, {agent: {"is_success": x} for agent, x in rewards.items()}


class Census(SideBySide):
    def state(self):
        return np.float32([agent in self.agents for agent in self.possible_agents])


class Faulty(SideBySide):
    """Its agent `short` is cut off after two steps, and `long` ends after three."""

    def __init__(self, fault):
        super().__init__(short=["probes:AB-v0", {}, 0], long=["probes:Count-v0", {}, 0])
        self.fault = fault

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = answer = super().step(actions)
        match self.fault, self.t:
            case "vanishes", 2:
                truncations["short"] = False
            case "lingers", 2:
                self.agents.append("short")
            case "no final observation", 2:
                del observations["short"]
            case "stranger", 1:
                self.agents.append("stranger")
            case "no reward", 1:
                del rewards["long"]
            case "nan", 1:
                rewards["long"] = np.nan
            case "pays the absent", 3:
                rewards["short"] = 100.0
            case "late mask", 1:
                infos["long"] = {"action_mask": [1, 0]}
            case "old", _:
                return observations, rewards, terminations, infos
        return answer
