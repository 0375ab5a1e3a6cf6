"""Losses, and the solvers that minimise them.

`losses` serves boosting and the linear models. `problem` states what a linear model minimises, `rows` stores its rows,
and `objective` evaluates it in one pass, with the worker code of `gradients` and `gram`. `solvers` chooses by `costs`
among `normal_equations`, `qr`, `newton`, `lbfgs` and `descent`. `sgd` is stochastic, and `scores` predicts.
`information` measures what standard errors need.
"""
