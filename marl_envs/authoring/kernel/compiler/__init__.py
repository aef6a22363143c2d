"""Turns hooks and phases into LLVM code, with Numba as the front end."""
