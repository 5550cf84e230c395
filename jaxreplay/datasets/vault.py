"""flashbax's vaults: a Zarr array `[B, T, ...]` for each leaf, in one OCDBT store, which TensorStore reads."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jax

from jaxreplay.base.paths import PathLike, absolute
from jaxreplay.base.types import HostArray, PyTree
from jaxreplay.datasets.declared_arrays import reading


def load_vault(path: PathLike) -> PyTree:
    """Reads a local flashbax `Vault`, such as one of OG-MARL's datasets. It does not need flashbax.

    A vault does not say which of its arrays are observations or flags. Give the result to the `extend` of a
    `TrajectoryBuffer` with `num_envs=B`, or give each environment's column to `from_arrays`.

    Args:
        path: The folder that holds `metadata.json`, which flashbax names `rel_dir/vault_name/vault_uid`.

    Returns:
        The vault's pytree, with a dict for each named tuple or dataclass. Its leaves are NumPy arrays `[T, B, ...]`,
            time first, for the `T` steps that were written and flashbax's `add_batch_size`.

    Raises:
        FileNotFoundError: If a file of the vault is missing, with its path.
        ValueError: If the vault is damaged.
    """
    folder = absolute(path, "Download the vault first: nothing is fetched here.")
    if not (file := folder / "metadata.json").is_file():
        inside = sorted(found.parent.name for found in folder.glob("*/metadata.json"))
        remedy = f"Add one of {inside} to the path." if inside else "Give the folder rel_dir/vault_name/vault_uid."
        raise FileNotFoundError(f"path: expected a vault's folder, but {file} is missing. {remedy}")
    with reading(str(file)):
        metadata = json.loads(file.read_bytes())
        if int(metadata["version"]) != 1:
            raise ValueError(f"expected a vault of version 1.x, got {metadata['version']}")
        structure = metadata["structure_shape"]
    _check_files(folder)
    with reading(f"{folder}: vault_index"):
        length = int(_open(folder, "vault_index").read().result()[0])

    def read(keys: tuple[Any, ...], _: str) -> HostArray:
        name = "".join(f"{getattr(key, 'key', '')}." for key in keys)  # flashbax leaves out a position in a list
        with reading(f"{folder}: {name[:-1]}"):
            array = _open(folder, name)[:, :length]
            leaf: HostArray = array.transpose([1, 0, *range(2, array.rank)]).read().result()
        return leaf

    return jax.tree_util.tree_map_with_path(read, structure)


def _check_files(folder: Path) -> None:
    """Walks the newest version of the store's tree. TensorStore would read a missing file as empty, and not name it."""
    import tensorstore  # Orbax brings it

    def dump(location: str | None) -> Any:
        with reading(str(folder)):
            return tensorstore.ocdbt.dump(base, location).result()

    def check(file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. The vault is incomplete, so download or copy it again.")

    check(folder / "manifest.ocdbt")
    base = tensorstore.KvStore.open(_base(folder)).result()
    entries = [dump(None)["versions"][-1]["root"]]
    while entries:
        entry = entries.pop()
        if location := entry.get("location") or entry.get("indirect_value"):
            check(folder / unquote("".join(location.split(":")[1:3])))  # kind:folder:file:offset:length
        if "location" in entry:
            entries += dump(location)["entries"]


def _open(folder: Path, name: str) -> Any:
    import tensorstore

    store = {"driver": "ocdbt", "base": _base(folder), "path": name}
    return tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()


def _base(folder: Path) -> dict[str, str]:
    return {"driver": "file", "path": f"{folder}/"}
