"""How actions, players and foods are numbered."""

NONE, NORTH, SOUTH, WEST, EAST, LOAD = range(6)
Y, X, LEVEL = range(3)  # the columns of `players` and `foods`
