"""CUDA against the CPU. `make gpu` runs these tests, and `make test` runs some on a stand-in.

With MARL_ENVS_TEST_DEVICE=cpu they compare the CPU with itself, which tests the tests.
"""
