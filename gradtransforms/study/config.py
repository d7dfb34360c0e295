"""The options of a study that decide its results. A checkpoint holds exactly one config."""

import dataclasses
import re
from typing import Any

from gradtransforms.core.validation import validate_bool
from gradtransforms.execution.evaluation.measures import SELECTION_SCORE
from gradtransforms.training.interface import TRAINING_LOSS, UNNAMED

KEEP_CHOICES = "last", "best", "average"
_LOWER_IS_BETTER = {
    "bpb", "bpc", "brier", "ce", "cer", "cost", "deviance", "distance", "err", "error", "errors",
    "fid", "kl", "loss", "losses", "mae", "mape", "mse", "msle", "nll", "nmse", "nrmse",
    "perplexity", "ppl", "regret", "residual", "rmse", "rmsle", "smape", "wer", "xent",
}  # fmt: skip
_HIGHER_IS_BETTER = {
    "acc", "accuracy", "auc", "auprc", "auroc", "bleu", "dice", "elbo", "f1", "iou", "likelihood",
    "precision", "psnr", "r2", "recall", "return", "returns", "reward", "rewards", "ssim",
}  # fmt: skip
_REVERSING = {
    "drop", "free", "gain", "improvement", "inverse", "minus", "neg", "negative", "no", "reduction",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """The fields up to `patience` are arguments of `sweep`. Tracing sets those from `metric` on."""

    steps: int | None = None
    eval_every: int | None = None
    prune: bool = False
    keep: str = "last"
    patience: int | None = None
    search: dict[str, Any] | None = None
    """The arguments of a sampler that adds trials as it goes, as JSON values."""
    metric: str = ""
    maximize: bool = False
    metrics: list[str] = dataclasses.field(default_factory=list)
    """The names of an evaluation's values."""
    step_metrics: list[str] = dataclasses.field(default_factory=list)
    """The names of a step's values, other than its loss."""
    process_count: int = 1
    has_optimizer: bool = True
    """False for an `Algorithm`, whose loss, if it has one, need not fall."""
    averages_step_metrics: bool = False
    """Whether `metrics` are means of `step_metrics` over the last tenth of the steps taken."""

    def __post_init__(self) -> None:
        if self.keep not in KEEP_CHOICES:
            raise ValueError(f"keep must be one of {KEEP_CHOICES}, but is {self.keep!r}.")

    @property
    def is_adaptive(self) -> bool:
        return self.search is not None

    @property
    def sign(self) -> int:
        """Scores are stored times this, so that lower is always better."""
        return -1 if self.maximize else 1

    @property
    def ranking_index(self) -> int:
        """The index of the metric by which evaluations and trials are chosen."""
        has_selection_score = self.is_adaptive and SELECTION_SCORE in self.metrics
        return self.metrics.index(SELECTION_SCORE if has_selection_score else self.metric)

    @property
    def reported_index(self) -> int:
        return self.metrics.index(self.metric)

    def list_differences(self, new: "StudyConfig") -> list[str]:
        return [
            f"{name} was {old!r} and is now {vars(new)[name]!r}"
            for name, old in vars(self).items()
            if old != vars(new)[name]
        ]


def select_metric(metric: str | None, metrics: list[str]) -> str:
    return metric or (metrics[0] if len(metrics) == 1 else "loss")


def resolve_metric(
    metrics: list[str], metric: str | None, maximize: bool | None, has_optimizer: bool
) -> str:
    """Return the metric that ranks trials."""
    if len(set(metrics)) < len(metrics):
        raise ValueError(
            f"evaluate uses a name that the sweep needs for its own metric: {metrics}."
        )
    if not metrics:
        raise ValueError("No metric can rank trials. Have every step return it, or give evaluate.")
    chosen = select_metric(metric, [name for name in metrics if name != SELECTION_SCORE])
    # An algorithm's loss, such as PPO's, may say nothing of how good its model is.
    is_doubtful = maximize or (not has_optimizer and len(metrics) > 1)
    if chosen not in metrics or (is_doubtful and not metric and chosen in ("loss", TRAINING_LOSS)):
        choices = list(dict.fromkeys(metrics + [TRAINING_LOSS] * has_optimizer))
        raise ValueError(f"metric must say which of {choices} ranks trials, but is {metric!r}.")
    return chosen


def resolve_direction(
    metric: str, maximize: bool | None, function_name: str, can_verify: bool
) -> bool:
    """Return whether higher is better. An unnamed metric is minimized if that `can_verify`."""
    if maximize is None:
        name = function_name if metric == UNNAMED else metric
        words = set(re.split(r"[\W_]", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
        is_loss = words & _LOWER_IS_BETTER or re.search(r"loss$|cross.?entropy", name.lower())
        is_doubtful = (
            words & _REVERSING
            or re.match(r"1? *[-/]", name)
            or (words & _HIGHER_IS_BETTER and "loss" not in words)
        )
        if is_doubtful or not (is_loss or (metric == UNNAMED and can_verify)):
            name = metric if name == "<lambda>" else name
            raise ValueError(f"Is a higher `{name}` better? Pass maximize=True or maximize=False.")
    return validate_bool("maximize", maximize or False)
