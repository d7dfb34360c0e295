"""SOAP in float64 NumPy: as the manual describes it, and as it was published."""

import numpy as np
import scipy.linalg


def multiply_along_axes(matrices, x):
    for axis, matrix in matrices.items():
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x


def run_documented_soap(
    gradients, axes, b1, b2, eps, nesterov, shampoo_beta, precondition_frequency
):
    """Algorithms 3 and 4 of the paper, with momentum kept in the original coordinates.

    It departs where the manual says: the start, and how V follows a refresh.
    """
    shape = gradients.shape[1:]
    q = {axis: np.eye(shape[axis]) for axis in axes}
    covariance, m, v = dict.fromkeys(axes, 0), 0, 0
    for t, g in enumerate(gradients, 1):
        inverse = {axis: q[axis].conj().T for axis in axes}
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * abs(multiply_along_axes(inverse, g)) ** 2
        mean = m / (1 - b1**t)
        if nesterov:
            mean = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        rotated = multiply_along_axes(inverse, mean) / (np.sqrt(v / (1 - b2**t)) + eps)
        yield -multiply_along_axes(q, rotated)
        for axis in axes:
            flat = np.moveaxis(g, axis, 0).reshape(shape[axis], -1)
            outer = flat @ flat.conj().T
            covariance[axis] = shampoo_beta * covariance[axis] + (1 - shampoo_beta) * outer
            if t % precondition_frequency == 0 or t < precondition_frequency:
                power_iterate = covariance[axis] @ q[axis]
                order = np.argsort(-np.diag(inverse[axis] @ power_iterate).real)
                new = np.linalg.qr(power_iterate[:, order])[0]
                v, q[axis] = multiply_along_axes({axis: abs(new.conj().T @ q[axis]) ** 2}, v), new


def run_published_soap(gradient, w, rates, b1=0.95, b2=0.95, eps=1e-8, frequency=10):
    """The paper's Algorithm 3 with its defaults, in float64. It yields each step.

    The first gradient only gives the first bases, by an eigendecomposition. A refresh is the
    paper's Algorithm 4, and leaves V as it is.
    """
    g = gradient(w)
    left, right = (1 - b2) * g @ g.T, (1 - b2) * g.T @ g
    p, q = (scipy.linalg.eigh(x)[1][:, ::-1] for x in (left, right))
    m = v = 0
    for t, rate in enumerate(rates, 1):
        g = gradient(w)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (p.T @ g @ q) ** 2
        step = -rate * p @ (p.T @ m @ q / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)) @ q.T
        w = w + step
        yield step
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t % frequency == 0:
            p, q = np.linalg.qr(left @ p)[0], np.linalg.qr(right @ q)[0]
