"""Samples that the first release stored, and the envs that they were taken from.

A snapshot names the modules, classes and attributes of a user's env. So nothing in `kernels`,
`tensors` or `plain` may be renamed, moved or changed: they stand for code that users already have.
"""
