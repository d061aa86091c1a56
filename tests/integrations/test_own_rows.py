"""A rank fetches only its own rows, and its batches are still those of one process."""

import itertools
import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

import fxshard
from fxshard.distributed.world import world_for
from fxshard.integrations.loaders import global_batches
from fxshard.job import warn_once
from tests.support import assert_identical, on_all_ranks

ROWS = 23
DRAWS = {
    "nothing": lambda rows: 0,
    "torch": lambda rows: torch.rand(()),
    "random": lambda rows: random.random(),
    "numpy": lambda rows: np.random.rand(),
    "its own generator": lambda rows: rows.generator.random(),
    "its own torch generator": lambda rows: torch.rand((), generator=rows.torch_generator),
    "a count of its calls": lambda rows: rows.calls,
}
SEEN = []


class Curriculum(Dataset):
    """Each of these changes only some samples, and none of the first batch."""

    calls = 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.calls += 1
        return {"row": torch.tensor([index + 100.0 * self.is_hard()]), "name": str(index)}


class CountingItsCalls(Curriculum):
    def is_hard(self):
        return self.calls > 9


class CountingInItsClass(Curriculum):
    def is_hard(self):
        CountingInItsClass.total += 1
        return self.total > 9


class CountingInAGlobal(Curriculum):
    def is_hard(self):
        SEEN.append(0)
        return len(SEEN) > 9


class CountingInAClosure(Curriculum):
    def __init__(self):
        count = 0

        def counted():
            nonlocal count
            count += 1
            return count > 9

        self.transforms = [counted]

    def is_hard(self):
        return self.transforms[0]()


class WithAnIterator(Curriculum):
    def __init__(self):
        self.numbers = itertools.count()

    def is_hard(self):
        return next(self.numbers) > 9


class SeedingLate(Curriculum):
    generator = None

    def is_hard(self):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random() > 0.8


class OpeningLate(Curriculum):
    """Its samples depend on the index alone."""

    def __init__(self):
        self.table, self.log = None, []

    def is_hard(self):
        self.table = np.zeros(3) if self.table is None else self.table
        self.log.append(1)
        return self.table[0]


class Rows(Dataset):
    def __init__(self, draw="nothing"):
        self.draw, self.calls, self.fetched = draw, 0, torch.zeros(ROWS).share_memory_()
        self.generator, self.torch_generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.table = torch.arange(ROWS * 8.0).view(ROWS, 8)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.calls += 1
        self.fetched[index] += 1
        seed = worker.seed % 1000 if (worker := get_worker_info()) else 0
        return {"row": self.table[index, : 1 + index % 7] + DRAWS[self.draw](self) + seed, "name": str(index)}


def collate(samples):
    """It pads, draws and asks for its worker, as a collator for masked language models does."""
    rows, worker = pad_sequence([sample["row"] for sample in samples], batch_first=True), get_worker_info()
    return rows, torch.rand(2), worker.id if worker else -1, [int(sample["name"]) for sample in samples]


def two_epochs(loader):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return [(batch, torch.rand(())) for _ in range(2) for batch in loader]


def loader_of(rows, size, **settings):
    """Workers are forked, as in a script. The ranks' own way to start processes is a fork server."""
    context = "fork" if settings.get("num_workers") else None
    return DataLoader(rows, size, shuffle=True, collate_fn=collate, multiprocessing_context=context, **settings)


def shared(mesh, rows, **settings):
    loader = loader_of(rows, 2, **settings)
    return global_batches(loader, mesh.size(), world_for(mesh, torch.device("cpu")))


def check(mesh, draw, **settings):
    rows = Rows(draw)
    expected = two_epochs(loader_of(Rows(draw), 2 * mesh.size(), **settings))
    torch.testing.assert_close(two_epochs(shared(mesh, rows, **settings)), expected, rtol=0, atol=0)
    return int(rows.fetched.sum())


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.sampled(2)
def test_a_rank_fetches_its_share_and_gets_the_batches_of_one_process(mesh, settings):
    fetched = on_all_ranks(check(mesh, "nothing", **settings))
    assert sum(fetched) == 2 * (ROWS + mesh.size() - 1)  # All fetch an epoch's first row, to compare it.
    assert max(fetched) <= 2 * (ROWS // mesh.size() + 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("draw", list(DRAWS)[1:])
@pytest.mark.sampled(2)
def test_a_dataset_that_depends_on_more_than_the_index_is_fetched_whole_with_a_warning(mesh, draw, workers):
    warn_once.cache_clear()
    with mock.patch.object(logging.getLogger("fxshard"), "warning") as warning:
        assert check(mesh, draw, num_workers=workers) >= 2 * ROWS
    assert ["fetches all rows" in call.args[1] for call in warning.call_args_list] == [True] * (mesh.get_rank() == 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [kind.__name__ for kind in Curriculum.__subclasses__()])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_state_that_changes_only_some_samples_gives_the_batches_of_one_process(mesh, kind, workers):
    def fresh():
        CountingInItsClass.total, SEEN[:] = 0, []
        return globals()[kind]()

    expected = two_epochs(loader_of(fresh(), 2 * mesh.size(), num_workers=workers))
    assert_identical(two_epochs(shared(mesh, rows := fresh(), num_workers=workers)), expected)
    assert kind != "OpeningLate" or len(rows.log) <= ROWS + 3


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_spawned_workers_share_the_fetching(mesh):
    def loader(rows, size):
        return DataLoader(rows, size, collate_fn=collate, num_workers=1, multiprocessing_context="forkserver")

    ours = global_batches(loader(OpeningLate(), 2), 2, world_for(mesh, torch.device("cpu")))
    assert_identical(two_epochs(ours), two_epochs(loader(OpeningLate(), 4)))
    assert not ours.collate_fn.obstacle


@pytest.mark.ranks(2)
def test_a_dataset_of_hugging_face_is_shared(mesh):
    import datasets

    rows = datasets.Dataset.from_dict({"row": [[1.0] * (1 + n % 3) for n in range(ROWS)], "name": list(range(ROWS))})
    rows = rows.shuffle(0).with_format("torch")
    ours = shared(mesh, rows)
    assert_identical(two_epochs(ours), two_epochs(loader_of(rows, 4)))
    assert not ours.collate_fn.obstacle


@pytest.mark.ranks(2)
def test_ranks_with_different_datasets_do_not_get_a_mixture(mesh):
    rows = Rows()
    rows.table += mesh.get_rank()
    (first, _), *_ = two_epochs(shared(mesh, rows))
    assert_identical(first[0][:, 0], rows.table[first[3], 0])


@pytest.mark.ranks(2)
def test_a_row_that_cannot_be_read_raises_on_every_rank(mesh):
    rows = Rows()
    rows.table = rows.table[:-1]
    with pytest.raises(IndexError):
        two_epochs(shared(mesh, rows))


@pytest.mark.ranks(2)
def test_from_local_says_how_to_pad_rows_alike(mesh):
    with pytest.raises(fxshard.ShardingError, match="pad all to the longest"):
        fxshard.from_local(torch.zeros(2, 3 + mesh.get_rank()), mesh, ("x", None))


@pytest.mark.ranks(2)
def test_persistent_workers_keep_their_copy_of_the_dataset_as_in_one_process(mesh):
    def second_epoch(loader):
        torch.manual_seed(0)
        list(loader)
        loader.dataset.table = loader.dataset.table + 1
        return list(loader)

    settings = {"num_workers": 1, "persistent_workers": True}
    expected = second_epoch(loader_of(Rows(), 4, **settings))
    assert_identical(second_epoch(shared(mesh, Rows(), **settings)), expected)
