"""Losses, and the solvers that minimise them: L-BFGS, Newton's method, gradient descent and SGD."""
