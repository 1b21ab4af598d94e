"""Recorded data: finding a Minari data set, reading and checking its episodes, and opening its environment."""
