"""The rules, and the one step path that every env shares."""
