"""Whatever an optimizer holds comes back bit for bit, from a peer, from memory and from disk."""

import sys
from contextlib import closing
from functools import partial

import pytest
import torch
from harness import USER_CODE
from plain_job import SECRET, shards_of
from small_trainer import SmallTrainer

from titan_elastic.agent.keeper import Keeper
from titan_elastic.config import ConfigError
from titan_elastic.protocol.messages import StateVersion
from titan_elastic.replica.comm import heal
from titan_elastic.replica.tensors import Digest

sys.path.append(str(USER_CODE))
import own_optimizers as own

OPTIMIZERS = {
    "AdamW8bit": partial(own.low_bit, "AdamW8bit"),
    "AdamW4bit": partial(own.low_bit, "AdamW4bit"),
    "AdamWFp8": partial(own.low_bit, "AdamWFp8"),
    "Adafactor": lambda: own.adafactor,
    "schedule-free": lambda: own.ScheduleFree,
    "preconditioned": lambda: own.Preconditioned,
    "Lookahead": lambda: own.Lookahead,
}


pytestmark = pytest.mark.usefixtures("one_rank")


def copy_by_a_heal(connect, donor, joiner):
    peers, threads = connect(2)

    def digest_of(trainer):
        return Digest(trainer.state.tensors()).value()

    sending = threads.submit(heal.donate, peers[0], donor.state, 1, [0], list, digest_of(donor))
    heal.receive(peers[1], joiner.state, [0], list, partial(digest_of, joiner))()
    sending.result()()


def copy_by_a_snapshot(writer, reader):
    version = StateVersion(1, writer.step, "")
    with closing(Keeper("127.0.0.1", SECRET, list)) as keeper:
        first, second = (shards_of(each.state, [keeper.address], 0) for each in (writer, reader))
        first.reserve(1, None).result()
        first.copy(list)
        first.wait_for_copy()
        first.seal(version, 1, None, 0.0).result()
        second.fetch(version, keeper.address, 2)
        second.load()


@pytest.mark.long
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_as_if_nothing_had_happened(tmp_path, connect, name):
    new = partial(SmallTrainer, optimizer=OPTIMIZERS[name]())
    donor, joiner = new(tmp_path / "a").train(5).save(), new(tmp_path / "b").train(1)
    resumed = new(tmp_path / "a").resume()
    copy_by_a_heal(connect, donor, joiner)
    restore = resumed.state.back_up(list)
    copy_by_a_heal(connect, new(tmp_path / "c").train(9), resumed)
    restore()
    copy_by_a_snapshot(donor, replaced := new(tmp_path / "d"))

    assert resumed.step == joiner.step == 5
    assert resumed.warnings() == ""
    assert resumed.train(9).digest() == joiner.train(9).digest() == donor.train(9).digest()
    assert replaced.train(9).digest() == donor.digest()


def test_a_checksum_covers_the_scales_of_a_quantised_moment(tmp_path):
    trainer = SmallTrainer(tmp_path, optimizer=own.low_bit("AdamW8bit")).train(1)
    before = trainer.digest()
    trainer.optimizers.optimizers[0].state[trainer.model.weight]["exp_avg"].scale[3] *= 2
    assert trainer.digest() != before


class Growing(SmallTrainer):
    """Its bias starts out frozen, and its state gains a key."""

    best = None

    def __init__(self, *arguments):
        def without_the_bias(parameters, **options):
            parameters[1].requires_grad_(False)
            return torch.optim.AdamW(parameters[:1], **options)

        super().__init__(*arguments, optimizer=without_the_bias)

    def grow(self):
        [optimizer], [scheduler] = self.optimizers, self.schedule
        optimizer.add_param_group({"params": [self.model.bias.requires_grad_()], "lr": 0.01})
        scheduler.base_lrs.append(0.01)
        scheduler.lr_lambdas.append(lambda epoch: 1 / epoch)
        self.best = {"loss": torch.rand(2000)}
        return self

    def state_dict(self):
        return super().state_dict() | ({"best": self.best} if self.best else {})

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.best = state.get("best")


def test_a_group_and_a_key_that_appear_in_mid_run_are_healed_and_resumed(tmp_path, connect):
    donor, joiner = Growing(tmp_path / "a").train(2).grow().train(4).save(), Growing(tmp_path / "b")
    resumed = Growing(tmp_path / "a").resume()
    copy_by_a_heal(connect, donor, joiner)

    for each in resumed, joiner:
        assert each.best["loss"].equal(donor.best["loss"])
    assert resumed.train(7).digest() == joiner.train(7).digest() == donor.train(7).digest()


def test_such_a_checkpoint_is_refused_by_a_job_of_another_form(tmp_path):
    Growing(tmp_path).train(2).grow().train(3).save()
    with pytest.raises(ConfigError, match="unfrozen or regrouped in mid-run"):
        SmallTrainer(tmp_path).resume()


def test_a_job_that_unfreezes_a_parameter_between_launches_trains_it(tmp_path):
    Growing(tmp_path).train(2).save()
    trainer = SmallTrainer(tmp_path, {"checkpoint.exclude_from_loading": ["optimizer"]}).resume()
    assert trainer.step == 2 and trainer.model.bias.requires_grad


@pytest.mark.parametrize(
    "change",
    [{"checkpoint.exclude_from_loading": ["optimizer"]}, {"training.steps": 400}],
    ids=["a new optimizer", "more steps"],
)
def test_the_first_step_after_a_resume_has_the_schedules_rate(tmp_path, change):
    short = {"lr_scheduler.warmup_steps": 2, "training.steps": 6}
    SmallTrainer(tmp_path / "a", short).train(4).save()
    unbroken = SmallTrainer(tmp_path / "b", short | change).train(4)
    resumed = SmallTrainer(tmp_path / "a", short | change).resume()
    assert resumed.step == 4 and resumed.learning_rate() == unbroken.learning_rate()


def test_a_rate_that_the_jobs_own_code_has_set_stays(tmp_path):
    trainer = SmallTrainer(tmp_path).train(2)
    trainer.schedule.schedulers[0].base_lrs[0] /= 2
    trainer.train(3).optimizers.optimizers[0].param_groups[0]["lr"] = 0.5
    trainer.save()
    resumed = SmallTrainer(tmp_path).resume()
    assert resumed.learning_rate() == 0.5
    assert resumed.train(5).learning_rate() == trainer.train(5).learning_rate()
