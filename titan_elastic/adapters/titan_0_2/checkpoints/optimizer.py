"""Fits the optimizers to a checkpoint before a load, and to the config after it."""

from collections.abc import Set
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from torchtitan.components.checkpoint import OPTIMIZER

# By their names in a parameter group, and in the config.
_KEPT_SETTINGS = {"betas": "beta1 and beta2", "eps": "eps", "weight_decay": "weight_decay"}


def forget_unsaved_moments(optimizers: Any, keys: Set[str]) -> None:
    """Drops the state of parameters that never had a gradient, which torch would ask for."""
    unsaved = {
        id(value)
        for key, value in optimizers.state_dict().items()
        if f"{OPTIMIZER}.{key}" not in keys
    }
    for optimizer in optimizers:
        for parameter, state in list(optimizer.state.items()):
            if all(id(value) in unsaved for value in state.values()):
                del optimizer.state[parameter]


class ConfiguredSettings:
    """What the config asks of the optimizers. A load replaces that with what was saved."""

    def __init__(self, schedulers: Any) -> None:
        self._schedulers = list(getattr(schedulers, "schedulers", ()))
        self._groups = [
            [_settings(group) for group in scheduler.optimizer.param_groups]
            for scheduler in self._schedulers
        ]

    def apply(self) -> list[str]:
        """Puts a changed learning rate into effect. Returns what the user should know."""
        news = []
        for scheduler, configured in zip(self._schedulers, self._groups, strict=True):
            for number, wanted in enumerate(configured):
                news += _apply_rate(scheduler, number, wanted.get("initial_lr"))
                loaded = _settings(scheduler.optimizer.param_groups[number])
                # These may follow a schedule of the user's own, so they are not overwritten.
                news += [
                    f"optimizer.{key} is {wanted[name]} in the config, but the checkpoint's "
                    f"{loaded[name]} stays in force. To change it, start the optimizer over with "
                    'checkpoint.exclude_from_loading = ["optimizer"]'
                    for name, key in _KEPT_SETTINGS.items()
                    if name in wanted and loaded[name] != wanted[name]
                ]
        return list(dict.fromkeys(news))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {
        name: group[name].item() if isinstance(group[name], torch.Tensor) else group[name]
        for name in ("initial_lr", *_KEPT_SETTINGS)
        if name in group
    }


def _apply_rate(scheduler: Any, number: int, rate: float | None) -> list[str]:
    group = scheduler.optimizer.param_groups[number]
    if rate is None or not hasattr(scheduler, "base_lrs"):
        return []
    # Either may have been left out of the load.
    saved = {float(scheduler.base_lrs[number]), float(group["initial_lr"])} - {rate}
    if not saved:
        return []
    if not isinstance(scheduler, LambdaLR):
        return [
            f"the learning rate is {rate:g} in the config, but the checkpoint's {min(saved):g} "
            "stays in force. To change it, start both over with "
            'checkpoint.exclude_from_loading = ["optimizer", "lr_scheduler"]'
        ]
    scheduler.base_lrs[number] = group["initial_lr"] = rate
    scheduled = rate * scheduler.lr_lambdas[number](scheduler.last_epoch)
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(scheduled)
    else:
        group["lr"] = scheduled
    scheduler._last_lr[number] = scheduled
    return [f"the learning rate is now the config's {rate:g}; the checkpoint had {min(saved):g}"]
