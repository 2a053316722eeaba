import json
from pathlib import Path

import msgpack
import pytest

from blockmgr import FormatError
from blockmgr.registry import Registry
from blockmgr.weights.agreement import Vote
from blockmgr.weights.discovery import Head, Holder, Reader, Run, RunHistory, pack, unpack
from tests.weights import blank, groups, together, weights

GOLDEN = Path(__file__).parent / "golden/registry-entries-v1.json"
LANES = bytes(range(16))
ENTRIES = {
    "head": Head("00112233aabbccdd", 3, "step-7", ["publisher:global-rank:0"], [LANES], False),
    "run": Run("00112233aabbccdd"),
    "readers": Reader("receiver:global-rank:0 on node", "00112233aabbccdd.2", "", False),
    "history": RunHistory("00112233aabbccdd", [6, "step-7"]),
    "holders": Holder("00112233aabbccdd.3", "step-7", "0a1b", "2c3d", b"\x00agent", 1, "00112233aabbccdd.2", True),
    "votes": Vote(4, "commit", None, ["RefitError", "nothing is prepared"]),
}


@pytest.mark.parametrize(("name", "entry"), ENTRIES.items())
def test_the_stored_forms_do_not_change(name, entry):
    stored = bytes.fromhex(json.loads(GOLDEN.read_text())[name])
    assert pack(entry) == stored
    assert unpack(type(entry), stored) == entry
    assert unpack(type(entry), msgpack.packb([1, *entry, "added later"])) == entry
    with pytest.raises(FormatError, match="protocol 2"):
        unpack(type(entry), msgpack.packb([2, *entry]))


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x01", b"\x90", b"\x92\x01\x01"])
def test_what_is_no_entry_is_refused(data):
    with pytest.raises(FormatError):
        unpack(Head, data)


def test_every_entry_of_a_refit_has_one_of_those_forms(job):
    together(lambda _, end: end.publish(weights(), version=1), [job.publisher(group=group) for group in groups(2)])
    receiver = job.receiver(blank(weights()))
    receiver.update()
    with Registry(job.url) as registry:
        found = {name.split("/")[2]: value for name, value in registry.items().items()}
        assert json.loads(found.pop("tables"))["version"] == 1
        assert found.keys() == ENTRIES.keys()
        for name, value in found.items():
            assert pack(unpack(type(ENTRIES[name]), value)) == value
        registry.put("weights/m/head", msgpack.packb([2]))
        with pytest.raises(FormatError, match="protocol 2"):
            receiver.update()
