"""The small files beside a checkpoint count the same on disk, in a zip and on the hub."""

import shutil

import pytest

import model
from model.checkpoints.parts import small_files
from model.checkpoints.trees import Listing
from model.tokenization.dictionary import Dictionary
from tests.support import copy_fixture, write_files, write_json

CODES = ["bpecodes", "code", "bpe.code", "codes.32k", "bpe_codes.txt"]
NOT_CODES = ["decode.py", "encoder.json", "get_codes.sh", "codegen.bin", "starcoder.pt"]


def test_what_a_folder_would_use_is_fetched_and_weights_are_not():
    used = [
        *CODES,
        "gpt3_large_sparse_2048.json",
        "ds_config_2.json",
        "input.txt",
        "bpe_3w_new/a.model",
    ]
    listing = Listing("a/b", [*used, "codegen.bin", "code.safetensors", "train.json"], None)
    assert sorted(small_files(listing, listing.place(""))) == sorted(used)


def test_a_zip_keeps_a_sparse_config_of_any_name(tmp_path, notices):
    folder = copy_fixture("rugpt3", tmp_path)
    section = {"mode": "fixed", "block": 16, "num_local_blocks": 1}
    write_json(folder / "run 7.json", {"sparse_attention": section})
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    loose, packed = (
        model.load(path, None, 4, "cpu").logits(range(40)) for path in (folder, archive)
    )
    assert packed.equal(loose) and sum("block-sparse" in notice for notice in notices) == 2


@pytest.mark.parametrize("name", CODES)
def test_only_merges_are_taken_for_merges(name, tmp_path, notices):
    write_files(tmp_path, dict.fromkeys(NOT_CODES, "x y") | {"dict.txt": "lo@@ 1\nw 1\nlow 1"})
    assert Dictionary(tmp_path / "dict.txt", 2).encode("low") == [2, 6] and "bpecodes" in notices[0]
    write_files(tmp_path, {name: "#version: 0.2\nl o"})
    assert Dictionary(tmp_path / "dict.txt", 2).encode("low") == [2, 4, 5]
