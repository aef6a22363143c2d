"""How actions, players and foods are numbered."""

import numpy as np

NONE, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
DOWN, RIGHT = np.array([0, -1, 1, 0, 0, 0]), np.array([0, 0, 0, -1, 1, 0])  # by action
Y, X, LEVEL = range(3)  # the columns of `players` and `foods`
