"""Losses, and the solvers that minimise them.

`losses` serves boosting and the linear models. `problem` states what a linear model minimises, `objective` evaluates it
in one pass, and `solvers` chooses and runs one of `qr`, `newton`, `lbfgs` and `descent`. `sgd` has the stochastic ones.
"""
