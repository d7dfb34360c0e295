import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradtransforms as gt


@given(st.floats(0.05, 0.3), st.floats(0, 0.2), st.floats(-0.1, 0.2))
def test_the_pressure_adds_up_to_the_kutta_joukowski_lift_and_no_drag(thickness, camber, attack):
    x, y, pressure = gt.problems.joukowski(thickness, camber, attack, np.linspace(0, 1, 20_001))
    force = 1j * np.sum((pressure[1:] + pressure[:-1]) / 2 * np.diff(x + 1j * y))
    radius = np.hypot(1 + thickness, camber)
    lift = 8 * np.pi * radius * np.sin(attack + np.arcsin(camber / radius))
    assert force * np.exp(-1j * attack) == pytest.approx(1j * lift, abs=1e-4)


def test_noise_takes_sgd_off_the_saddle():
    still = gt.record_path(gt.problems.saddle(), gt.sgd(0.1), steps=300)
    noisy = gt.record_path(gt.problems.saddle(noise=0.01), gt.sgd(0.1), steps=300)
    assert not still.params.any()
    np.testing.assert_allclose(abs(noisy.params[-1]), [0, 1], atol=0.02)


@pytest.mark.slow
def test_the_demonstration_ranks_every_optimizer_and_saves_a_picture(tmp_path):
    command = [sys.executable, "-m", "gradtransforms", "--steps", "200", "--plot", "sweep.png"]
    output = subprocess.run(
        [*command, "--seconds", "8"], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert output.splitlines()[-1].startswith("tx = gt.")
    rows = [line.lstrip(" =?").split() for line in output.splitlines()[3:]]
    rows = [row for row in rows if row and row[0].isdigit()]
    best = {row[2]: float(row[4]) for row in reversed(rows)}
    assert set(best) == {"SGD", "momentum", "AdaGrad", "RMSProp", "Adam", "Muon", "SOAP"}
    assert best["Adam"] < best["SGD"] < np.var(gt.problems.airfoil().data.arrays[1])
    assert matplotlib.image.imread(tmp_path / "sweep.png").std() > 0


def test_importing_changes_no_hyperparameter_and_loads_no_extra():
    script = (
        "import sys, jax, optax; before = dict(jax.config.values); import gradtransforms;"
        "assert before.items() <= jax.config.values.items();"
        "assert not {'matplotlib', 'pandas', 'orbax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
