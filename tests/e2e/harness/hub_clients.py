"""Uses the repositories of `Sandbox::publish_for_clients` as a notebook would."""

import hashlib
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from transformers import AutoConfig, AutoTokenizer


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def raises(error, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except error:
        return True
    return False


assert AutoConfig.from_pretrained("clients/model").n_layer == 7
assert AutoTokenizer.from_pretrained("clients/model")("hello world")["input_ids"] == [1, 2]

folder = hub.snapshot_download("clients/model", allow_patterns="*.json", ignore_patterns="tok*", local_dir="some")
assert [name for name in files_in(folder) if not name.startswith(".cache")] == ["config.json", "sub dir/ü.json"]

fs = hub.HfFileSystem()
assert fs.ls("clients/model/sub dir", detail=False) == ["clients/model/sub dir/ü.json"]
assert [entry["name"] for entry in fs.ls("clients/model") if entry["type"] == "directory"] == ["clients/model/sub dir"]

path = hub.hf_hub_download("clients/data", "train/0.parquet", repo_type="dataset")
data = Path(path).read_bytes()
print(hashlib.sha256(data).hexdigest())
assert fs.info("datasets/clients/data/train/0.parquet", refresh=True)["size"] == len(data)
with fs.open("datasets/clients/data/train/0.parquet") as file:
    file.seek(-8, 2)
    assert file.read() == data[-8:]

assert raises(errors.RemoteEntryNotFoundError, hub.hf_hub_download, "clients/model", "missing.json")
assert raises(FileNotFoundError, fs.ls, "clients/model/missing")
