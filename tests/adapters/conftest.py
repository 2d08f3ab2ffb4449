import pytest


@pytest.fixture(scope="module")
def one_rank():
    """Makes this process the only rank of a replica on TorchTitan 0.2.2, for a `SmallTrainer`."""
    import torch.distributed as dist
    from torchtitan.components import checkpoint

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        # TorchTitan collects at every save and load, which takes far longer than they do.
        patch.setattr(checkpoint.GarbageCollection, "collect", lambda *_: None)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()
