"""The workarounds for TorchTitan's data loaders."""

import multiprocessing
from unittest.mock import Mock

from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS, HuggingFaceTextDataset

from titan_elastic.adapters.titan.demo import ByteTokenizer
from titan_elastic.adapters.titan_0_2.data import SlotLoaders
from titan_elastic.adapters.titan_0_2.patches.loaders import make_cursors_exact


def test_a_loader_workers_cursor_is_that_of_its_batch_however_late_it_is_sent(monkeypatch):
    has_read_on = multiprocessing.Event()

    class SentLate:
        def __init__(self, samples):
            [(_, self.labels)] = samples
            if ord("b") in self.labels:
                has_read_on.set()

        def __reduce__(self):
            has_read_on.wait()
            return list, (self.labels.tolist(),)

    def loader():
        data = HuggingFaceTextDataset("letters", None, ByteTokenizer(), seq_len=8, infinite=True)
        return StatefulDataLoader(data, num_workers=1, collate_fn=SentLate)

    rows = Dataset.from_dict({"text": [letter * 10 for letter in "abcdef"]})
    letters = DatasetConfig("letters", lambda _: rows, lambda row: row["text"])
    monkeypatch.setitem(DATASETS, "letters", letters)
    make_cursors_exact()
    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    resumed = iter(second)
    assert [next(resumed) for _ in range(3)] == [next(batches) for _ in range(3)]


def test_a_reader_builds_its_own_copy_of_a_users_loader_which_may_have_threads():
    trainer = Mock(dataloader="built in the trainer")
    trainer.parallel_dims.get_optional_mesh.return_value = None
    loaders = SlotLoaders(trainer, Mock(data_ranks=1, settings=Mock(group_size=1)), own_slot=0)
    loaders.build_dataloader = lambda **_: "built anew"
    forking = multiprocessing.get_context("fork")
    opened = forking.SimpleQueue()
    reader = forking.Process(target=lambda: opened.put(loaders.open(0)))
    reader.start()
    reader.join()

    assert reader.exitcode == 0
    assert (opened.get(), loaders.open(0)) == ("built anew", "built in the trainer")
