"""`load_vault` gives what flashbax reads, time first."""

import jax
import pytest

from jaxreplay.datasets import load_vault


def test_each_row_is_what_flashbax_gives(copy_of, theirs, assert_same):
    folder = (vault := copy_of("vault")).rename(vault.with_name("100% of a #vault?"))
    leaves = jax.tree_util.tree_leaves_with_path(load_vault(folder / "run"))
    expected = {name: leaf.swapaxes(0, 1) for name, leaf in theirs("vault").items()}
    assert expected["['obs']['pixels']"].shape == (15, 2, 4, 3)
    assert_same({jax.tree_util.keystr(path): leaf for path, leaf in leaves}, expected)


def test_a_missing_file_is_named_unless_it_held_only_what_was_written_again(copy_of, assert_same):
    whole, named = load_vault(folder := copy_of("vault") / "run"), 0
    for file in sorted(path for path in folder.rglob("*") if path.is_file()):
        hidden = file.rename(folder / "hidden")
        try:
            result = load_vault(folder)
        except FileNotFoundError as error:
            result = str(error)
        hidden.rename(file)
        if isinstance(result, str):
            named += 1
            assert str(file) in result
        else:
            assert_same(result, whole)
    assert named >= 3


def test_the_folder_above_a_vault_lists_its_vaults(written):
    with pytest.raises(FileNotFoundError, match=r"Add one of \['run'\]"):
        load_vault(written / "vault")
