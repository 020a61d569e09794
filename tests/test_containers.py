import io
import os
import pickle
import sys
import tempfile
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from model import ModelError
from mpu_compat import safe_load
from mpu_compat.files import read_ahead
from mpu_compat.files.containers import open_container
from mpu_compat.files.errors import CheckpointError
from mpu_compat.files.stored import Region, Storage, StoredTensor
from mpu_compat.files.unpickle import Foreign, Unpickler
from tests import fuzz
from tests.support import RUGPT2, assert_matches_upstream, copy_fixture, load_fixture, rewrite

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


def unpickled(data):
    return Unpickler(lambda reference: None).load(io.BytesIO(data))


@given(VALUES, st.integers(1, 5))
def test_plain_data_comes_back_as_pickle_gives_it(value, protocol):
    assert unpickled(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("container", ["legacy", "zip", "deflated"])
def test_views_of_every_type_equal_torchs(tmp_path, container):
    base, path = torch.arange(60.0), tmp_path / "views.pt"
    tensors = {
        "offset": base[7:19].view(3, 4),
        "turned": base.view(6, 10).t()[1::2],
        "none": base[:0],
    }
    tensors |= {str(t): base.to(t) for t in (torch.half, torch.bfloat16, torch.int64, torch.bool)}
    tensors |= {"scalar": base[3], "parameter": torch.nn.Parameter(base[:4])}
    torch.save(tensors, path, _use_new_zipfile_serialization=container != "legacy")
    if container == "deflated":
        with (
            zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
            zipfile.ZipFile(path, "w", 8) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
    loaded = safe_load.load(path)
    path.unlink()  # on Windows this fails if the file is still held
    assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())


def test_a_pickle_that_would_run_a_command_runs_nothing(tmp_path, cli):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy_fixture("rugpt2-fp16", tmp_path)
    rewrite(next(folder.rglob("*.pt")), lambda state: state.update(args=Trap()))
    assert_matches_upstream(load_fixture("rugpt2-fp16", folder), "rugpt2-fp16")
    assert "mkdir (foreign, ignored)" in cli("inspect", "--model", folder).out
    assert not (tmp_path / "ran").exists()


def test_names_are_never_imported():
    assert isinstance(unpickled(b"cthis\ns\n)R."), Foreign)
    assert "this" not in sys.modules


def test_optimizer_state_is_never_read(monkeypatch):
    read, original = [], StoredTensor.read
    monkeypatch.setattr(
        StoredTensor, "read", lambda self: read.append(tensor := original(self)) or tensor
    )
    loaded = load_fixture("rugpt2-fp16")
    assert sum(tensor.nbytes for tensor in read) == 2 * loaded.facts["parameters"]


@pytest.mark.parametrize(
    "fields",
    [
        (9, (2,), (1,)),
        (0, (11,), (1,)),
        (0, (2,), (10,)),
        (0, (2,), (-1,)),
        (-1, (1,), (1,)),
        (0, (2, 2), (1,)),
    ],
)
def test_a_tensor_outside_its_storage_is_refused(fields):
    with pytest.raises(ValueError, match="outside"):
        StoredTensor(Storage(torch.float32, 10), *fields)


def test_a_tensor_cannot_blow_up_by_repeating_one_value(tmp_path):
    torch.save(torch.zeros(1).expand(10**6, 10**6), tmp_path / "bomb.pt")
    with pytest.raises(CheckpointError, match="larger than the data"):
        open_container(Region.whole(tmp_path / "bomb.pt")).value.read()


def test_keys_that_take_for_ever_to_hash_and_huge_memo_indexes_cost_nothing():
    [key] = unpickled(b"}N" + b"2\x86" * 200 + b"Ns.")
    assert len(key) == 2
    assert unpickled(b"Nr\xff\xff\xff\x7f.") is None


def test_a_state_dict_that_contains_itself_is_refused(tmp_path):
    state = {}
    state["a"] = state["b"] = state
    torch.save({"model": state}, tmp_path / "loop.pt")
    with pytest.raises(ModelError, match="limit"):
        load_fixture("rugpt2-fp16", tmp_path / "loop.pt")


@pytest.mark.parametrize("kind", fuzz.KINDS)
@pytest.mark.slow
def test_damaged_files_open_or_are_refused(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert fuzz.fuzz(kind, range(40), tmp_path)["refused"]


@pytest.mark.windows
def test_tensors_read_ahead_are_the_files_own_and_leave_it_free(tmp_path):
    path, base = tmp_path / "model.safetensors", torch.arange(21.0)
    saved = {"a": base.view(3, 7), "b": base.half(), "c": base.byte(), "none": torch.empty(0, 2)}
    save_file(saved, path, {"format": "pt"})
    with read_ahead.reading(path):
        stored = open_container(Region.whole(path)).value
        once, twice = stored["a"].read(), stored["a"].read()
        once += 1
        assert torch.equal(twice, saved["a"]) and torch.equal(once, twice + 1)
        path.unlink()  # so these can only come from the head start
        assert all(torch.equal(stored[name].read(), saved[name]) for name in ("b", "none"))
    with pytest.raises(FileNotFoundError):  # what nobody took is not kept
        stored["c"].read()


@pytest.mark.parametrize("cut", [None, 4, 100, -100])
def test_the_head_start_changes_neither_a_text_nor_an_error(cli, cut, tmp_path, monkeypatch):
    folder = tmp_path / "converted"
    assert cli("convert", *RUGPT2, "--output", folder).code == 0
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:cut])
    taken, take = [], read_ahead.take
    monkeypatch.setattr(read_ahead, "take", lambda *place: taken.append(take(*place)) or taken[-1])
    command = ("generate", "--model", folder, "--prompt", "кот", "--seed", 1)
    early = cli(*command)
    assert (early.code, any(taken)) == ((2, False) if cut else (0, True))
    monkeypatch.setattr(read_ahead, "_MAX_BYTES", 0)
    plain = cli(*command)
    assert (plain.out, plain.err.splitlines()[0]) == (early.out, early.err.splitlines()[0])


def test_a_safetensors_file_whose_first_bytes_spell_pk_is_no_zip(tmp_path):
    header = b'{"a": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}'.ljust(0x4B50)
    (path := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + b"\1\2")
    assert open_container(Region.whole(path)).value["a"].read().tolist() == [1, 2]
