import json
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blockmgr.cache.keys import KeySpace
from blockmgr.errors import ConfigError

SPACE = KeySpace(model="org/name", dtype="bfloat16", page_size=4, geometry=(32, 2, 1024), shard=(0, 2), weights="abc")
TOKENS = list(range(100, 118))
token_lists = st.lists(st.sampled_from([0, 1, 256, -200, 2**31 - 1]), max_size=20)


def test_keys_never_change():
    golden = json.loads((Path(__file__).parent / "golden" / "keys-v1.json").read_text())
    assert [key.hex() for key in SPACE.keys(TOKENS)] == golden["plain"]
    assert [key.hex() for key in SPACE.keys(TOKENS, salt="é", lora=3, media=[(9, b"image")])] == golden["extras"]
    assert [key.hex() for key in SPACE.bind([b"a", "a", -1])] == golden["bound"]


def test_a_key_is_the_hash_of_its_parent_and_its_tokens():
    for page_size in [*range(1, 130), 1024, 100_000]:
        pages = np.random.default_rng(page_size).integers(-(2**31), 2**31, (4, page_size)).astype("<i4")
        keys = replace(SPACE, page_size=page_size).keys(pages.ravel())
        for parent, key, page in zip(keys[:-1], keys[1:], pages[1:], strict=True):
            assert key == blake2b(parent + page.tobytes(), digest_size=13).digest() + parent[13:]


@given(token_lists, token_lists, token_lists)
def test_keys_are_equal_exactly_where_prefixes_are(shared, left, right):
    left, right = shared + left, shared + right
    assert len(SPACE.keys(left)) == len(left) // 4
    for block, (one, other) in enumerate(zip(SPACE.keys(left), SPACE.keys(right), strict=False), 1):
        assert (one == other) == (left[: 4 * block] == right[: 4 * block])


@given(token_lists)
def test_the_container_of_the_tokens_does_not_matter(tokens):
    tensor = torch.tensor(tokens)
    for form in (tuple(tokens), np.array(tokens, ">i4"), np.repeat(tokens, 2)[::2], tensor, tensor[None], list(tensor)):
        assert SPACE.keys(form) == SPACE.keys(tokens)


def test_everything_that_shapes_a_block_reaches_its_key():
    changes = [
        {"model": "org/other"},
        {"dtype": "float16"},
        {"page_size": 2},
        {"geometry": (32, (2, 1024))},
        {"geometry": (322, 1024)},
        {"shard": (1, 2)},
        {"shard": "abc", "weights": (0, 2)},
        *({"weights": weights} for weights in (None, "", 7, "7", b"7", ("run", 7))),
    ]
    extras = [{}, {"salt": ""}, {"salt": "ab"}, {"lora": "ab"}, {"salt": "a", "lora": "b"}, {"lora": 0}]
    extras += [{"media": media} for media in ("ab", ["a", "b"], ["b", "a"], [(1, "ab")])]
    chains = [replace(SPACE, **change).keys(TOKENS) for change in changes]
    chains += [SPACE.keys(TOKENS, **extra) for extra in extras]
    chains += [replace(SPACE, **change).bind([1, 2]) for change in changes]
    chains += [SPACE.bind([1, 2], salt="a"), SPACE.bind([1, 2], lora="a"), SPACE.bind([1, "1", b"1"])]
    hashes = [key[:13] for chain in chains for key in chain]
    assert len(set(hashes)) == len(hashes)


def test_text_before_an_image_is_shared_and_nothing_after_it():
    cat, dog = (SPACE.keys(TOKENS, media=[(9, image)]) for image in ("cat", "dog"))
    assert cat[:2] == dog[:2] == SPACE.keys(TOKENS[:8])
    assert not set(cat[2:]) & set(dog[2:])


@st.composite
def requests(draw):
    tokens = list(TOKENS[: draw(st.integers(1, len(TOKENS)))])
    if draw(st.booleans()):
        tokens[draw(st.integers(0, len(tokens) - 1))] = 7
    media = draw(st.lists(st.tuples(st.sampled_from([0, 5, 13]), st.sampled_from("ab")), max_size=1))
    extras = {name: draw(st.sampled_from([None, None, None, "a"])) for name in ("salt", "lora")}
    return {"tokens": tokens, "media": [item for item in media if item[0] < len(tokens)], **extras}


@settings(max_examples=400)
@given(requests(), requests(), st.integers(0, 4), st.sampled_from([lambda keys: keys, list]))
def test_known_keys_change_nothing_or_are_refused(earlier, later, cut, form):
    known, fresh = form(SPACE.keys(**earlier)[:cut]), SPACE.keys(**later)
    if fresh[: len(known)] == known:
        assert SPACE.keys(**later, known=known) == fresh
    else:
        with pytest.raises(ConfigError, match="known"):
            SPACE.keys(**later, known=known)


@given(st.integers(1, len(TOKENS)), st.integers(0, len(TOKENS) - 1))
def test_keys_can_be_extended_as_a_request_grows(cut, offset):
    media = [(offset, "image")]
    known = SPACE.keys(TOKENS[:cut], salt="tenant", media=media if offset < cut else None)
    assert SPACE.keys(TOKENS, salt="tenant", media=media, known=known) == SPACE.keys(TOKENS, salt="tenant", media=media)


def test_tokens_that_are_edited_in_place_no_longer_fit_their_keys():
    tokens = np.array(TOKENS, np.int32)
    known = SPACE.keys(tokens)
    tokens[5] = 7
    with pytest.raises(ConfigError, match="from block 1 on"):
        SPACE.keys(tokens, known=known)


def test_keys_from_before_an_update_are_recognised_however_they_are_cut():
    old, updated = SPACE.keys(TOKENS), SPACE.with_weights(8)
    new = updated.keys(TOKENS)
    for form in (lambda k: k, lambda k: k[1:3], list, lambda k: [k[2]], lambda k: [bytes.fromhex(k[0].hex())]):
        assert updated.owns(form(new)) and not updated.owns(form(old))
    assert not updated.owns(new[:2] + old[2:])
    assert not updated.owns(SPACE.bind([1])) and updated.owns(updated.bind([1]))
    assert not updated.owns(updated.keys(TOKENS, known=old[:0]))
    assert not updated.owns(updated.keys(TOKENS, known=old[:2])[2:])
    assert not updated.owns([1]) and not updated.owns([b"short"])


def test_a_request_that_spans_an_update_and_its_rollback_is_recognised():
    old, back = SPACE.keys(TOKENS), SPACE.with_weights(8).with_weights("abc")
    assert back.tag == SPACE.tag and [key[:13] for key in back.keys(TOKENS)] == [key[:13] for key in old]
    assert not back.owns(old[1:]) and not back.owns(list(old)) and back.owns(back.keys(TOKENS))
    assert SPACE.with_weights("abc").owns(old)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SPACE.keys("some text"), "token ids"),
        (lambda: SPACE.keys(None), "token ids"),
        (lambda: SPACE.keys([1, 2.5]), "token 1 is 2.5"),
        (lambda: SPACE.keys([1, 2**32 - 1]), "token 1 is 4294967295"),
        (lambda: SPACE.keys(np.array([1, 2**32 + 1])), "token 1 is 4294967297"),
        (lambda: SPACE.keys(torch.ones(2, 8, dtype=torch.long)), r"shape \(2, 8\)"),
        (lambda: SPACE.keys(torch.ones(8)), "float32"),
        (lambda: SPACE.keys(TOKENS, salt=object()), "salt holds"),
        (lambda: SPACE.keys(TOKENS, media=[(-1, "a")]), "offset -1"),
        (lambda: SPACE.keys(TOKENS, media=[(18, "a")]), "offset 18, which is none of the 18 tokens"),
        (lambda: SPACE.keys(TOKENS, media=[(3, "")]), "content hash"),
        (lambda: SPACE.keys(TOKENS, media=[np.zeros(2)]), "content hash"),
        (lambda: SPACE.keys(TOKENS[:4], known=SPACE.keys(TOKENS)), "pass all the tokens"),
        (lambda: SPACE.bind([1, None]), "key 1 is None"),
        (lambda: SPACE.bind(b"one hash"), "one hash for each block"),
        (lambda: SPACE.with_weights(7.5), "weights holds 7.5"),
        (lambda: replace(SPACE, model=""), "model is"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
