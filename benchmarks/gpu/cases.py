"""Descriptions of sweeps that can be sent to another process."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gradtransforms as gt
from benchmarks import workloads


class SweepCase(NamedTuple):
    model_name: str
    build_workload: Callable
    trial_count: int
    step_count: int

    def __str__(self):
        return f"{self.model_name}, {self.trial_count:,} trials x {self.step_count:,} steps"

    @property
    def learning_rates(self):
        return np.geomspace(1e-4, 1e-2, self.trial_count)

    def run_sweep(self, task, optimizer=gt.adam, **options):
        trials = {"learning_rate": self.learning_rates}
        return gt.sweep(task, optimizer, trials, steps=self.step_count, progress=False, **options)


def describe_mlp(width, depth):
    return f"digits MLP {width}", functools.partial(workloads.digits_mlp, width, depth)


def describe_convnet(channel_count):
    return f"digits conv {channel_count}", functools.partial(workloads.digits_conv, channel_count)


def describe_transformer(data_directory, width, depth, context_length, batch_size):
    shape = width, depth, context_length, batch_size, max(1, width // 64)
    return f"transformer {width}", functools.partial(workloads.transformer, data_directory, *shape)


PHYSICS_INFORMED = "physics-informed 32", workloads.physics_informed
QUICK_CASE = SweepCase(*describe_mlp(8, 1), 4, 40)
