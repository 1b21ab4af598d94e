"""Games of several agents, from PettingZoo and JaxMARL, each shown as one environment of joint observations."""
