"""Reaches into FSDP's private state, to free gathered weights at any time."""

from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def force_reshard(module: FSDPModule) -> None:
    """Does what `module.reshard()` does, even after an exception in the forward pass.

    FSDP then still thinks that the pass is under way, and would keep some weights gathered.
    """
    state = module._get_fsdp_state()
    # Later versions of torch have a list of groups where 2.10 has one.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        group._training_state = TrainingState.IDLE
    module.reshard()
