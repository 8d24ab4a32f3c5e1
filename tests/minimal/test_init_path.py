import pytest

import xorjax


def test_a_path_as_init_gets_advice_that_works(small_model, tmp_path):
    small_model.to_numpy(tmp_path / "m.npz")
    with pytest.raises(xorjax.InputError, match=r"model\.save\(FOLDER\), not to_numpy"):
        xorjax.minimal.fit(init=str(tmp_path / "m.npz"))
    with pytest.raises(xorjax.CheckpointError, match="it is a file"):
        xorjax.minimal.load(tmp_path / "m.npz")

    with pytest.raises(xorjax.InputError) as refusal:
        xorjax.minimal.fit(init=small_model.save(tmp_path / "m"))
    assert eval(str(refusal.value).partition("give it ")[2]).seed == small_model.seed
