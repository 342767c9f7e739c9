"""Faster passes, each of which must agree with a plain one: replay, CPU kernels and compiling."""
