"""The textbook update rules in float64 NumPy. Each maps (g, t, state) to a direction."""

import collections

import numpy as np


def compute_sgd_direction(g, t, state, momentum=0.0, nesterov=False):
    state["u"] = momentum * state["u"] + g
    return g + momentum * state["u"] if nesterov else state["u"]


def compute_adagrad_direction(g, t, state, initial_accumulator_value=0.0, eps=1e-8, eps_root=0.0):
    state["s"] = state["s"] + abs(g) ** 2
    return g / (np.sqrt(initial_accumulator_value + state["s"] + eps_root) + eps)


def compute_rmsprop_direction(
    g, t, state, decay=0.9, eps=1e-8, eps_root=0, initial_scale=0, centered=False, **rest
):
    state["s"] = decay * state["s"] + (1 - decay) * abs(g) ** 2
    state["m"] = decay * state["m"] + (1 - decay) * g
    s = state["s"] + decay**t * initial_scale - centered * abs(state["m"]) ** 2
    return compute_sgd_direction(g / (np.sqrt(s + eps_root) + eps), t, state, **rest)


def compute_adam_direction(
    g, t, state, b1=0.9, b2=0.999, eps=1e-8, eps_root=0, nesterov=False, bias_correction=True
):
    def correct_bias(x, beta, t):
        return x / (1 - beta**t) if bias_correction else x

    m = state["m"] = b1 * state["m"] + (1 - b1) * g
    s = state["s"] = b2 * state["s"] + (1 - b2) * abs(g) ** 2
    mean = correct_bias(m, b1, t)
    if nesterov:
        mean = b1 * correct_bias(m, b1, t + 1) + (1 - b1) * correct_bias(g, b1, t)
    return mean / (np.sqrt(correct_bias(s, b2, t) + eps_root) + eps)


RULES = {
    "sgd": compute_sgd_direction,
    "adagrad": compute_adagrad_direction,
    "rmsprop": compute_rmsprop_direction,
    "adam": compute_adam_direction,
    "adamw": compute_adam_direction,
}


def run_optimizer(name, params, gradients, learning_rate, weight_decay=0.0, **hyperparams):
    """Return the dict of parameters after a step on each of the stacked `gradients`."""
    final = {}
    for key, theta in params.items():
        compute_dtype = np.result_type(theta.dtype, np.float64)
        theta, state = theta.astype(compute_dtype), collections.defaultdict(float)
        for t, g in enumerate(gradients[key].astype(compute_dtype), start=1):
            rate = learning_rate(t - 1) if callable(learning_rate) else learning_rate
            theta = theta - rate * (RULES[name](g, t, state, **hyperparams) + weight_decay * theta)
        final[key] = theta
    return final
