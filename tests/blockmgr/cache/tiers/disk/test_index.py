import tempfile
from contextlib import closing, suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr import FormatError
from blockmgr.cache.eviction import BlockIndex
from blockmgr.cache.tiers.disk import index

CAPACITY = 12
FIELDS = {"identity": "fuzz"}

changes = st.lists(st.tuples(st.lists(st.integers(0, CAPACITY - 1), unique=True, min_size=1), st.booleans()))


def write(history):
    """The file's bytes, what it should say in order of use, and every pair that it ever said."""
    model, ever, number = {}, set(), 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "index")
        for slots, filled in [([0], False), *history]:
            with closing(index.IndexFile(str(path), FIELDS, CAPACITY)) as file:
                file.read()
                keys = [(number := number + 1).to_bytes(16, "big") for _ in slots] if filled else None
                file.append([index.Change(slots, keys)] * (1 + len(slots) % 2 * 7))
            for position, slot in enumerate(slots):
                model.pop(slot, None)
                if keys:
                    model[slot] = keys[position]
            ever.update(model.items())
        return path.read_bytes(), model, ever


def read(body):
    entries = index.scan(index.encode_header(FIELDS) + body, FIELDS, CAPACITY).entries
    BlockIndex(CAPACITY).load(entries.key_list(), entries.slots)  # It refuses repeats, and slots out of range.
    return list(zip(entries.slots.tolist(), entries.key_list(), strict=True))


@settings(max_examples=25)
@given(changes)
def test_the_file_says_what_a_dict_would(history):
    data, model, _ = write(history)
    assert len(data) == index.index_bytes(CAPACITY)
    assert read(data[index.HEADER_BYTES :]) == list(model.items())


DATA, _, EVER = write([([slot, (slot * 5 + 1) % CAPACITY], slot % 4 > 0) for slot in list(range(CAPACITY)) * 4])
BODY = DATA[index.HEADER_BYTES :]
places = st.integers(0, len(BODY))
splices = st.one_of(st.binary(max_size=80), st.builds(lambda at, count: BODY[at : at + count], places, places))


@settings(max_examples=500)
@given(st.lists(st.tuples(places, st.integers(0, 96), splices), max_size=6))
def test_a_mangled_index_says_only_what_it_once_said(edits):
    body = BODY
    for at, removed, inserted in edits:
        body = body[:at] + inserted + body[at + removed :]
    assert EVER.issuperset(read(body))


@settings(max_examples=300)
@given(st.integers(0, index.HEADER_BYTES), st.binary(max_size=40), st.booleans())
def test_a_mangled_header_is_damaged_or_newer(at, junk, cut):
    header = DATA[:at] + junk + (b"" if cut else DATA[at + len(junk) : index.HEADER_BYTES])
    with suppress(FormatError):
        assert index.decode_header(header, "index") == (FIELDS if header[:4096] == DATA[:4096] else None)


def test_a_key_whose_first_slot_was_never_emptied_is_in_its_last(tmp_path):
    with closing(index.IndexFile(str(tmp_path / "index"), FIELDS, CAPACITY)) as file:
        file.read()
        file.append([index.Change([3, 4], [b"k" * 16, b"j" * 16]), index.Change([7], [b"k" * 16])])
    assert read((tmp_path / "index").read_bytes()[index.HEADER_BYTES :]) == [(4, b"j" * 16), (7, b"k" * 16)]


def test_a_full_journal_waits_for_the_disk_only_if_it_holds_flushed_records(tmp_path, monkeypatch):
    syncs = []
    with closing(index.IndexFile(str(tmp_path / "index"), FIELDS, CAPACITY)) as file:
        file.read()
        monkeypatch.setattr(index.os, "fdatasync", syncs.append)

        def syncs_of_a_fold():
            syncs.clear()
            file.append([index.Change(range(CAPACITY))] * 64)
            return len(syncs)

        assert syncs_of_a_fold() == 0
        file.sync()
        assert [syncs_of_a_fold(), syncs_of_a_fold()] == [1, 0]
    with closing(index.IndexFile(str(tmp_path / "index"), FIELDS, CAPACITY)) as file:
        file.read()
        assert syncs_of_a_fold() == 1
