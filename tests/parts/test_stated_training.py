"""What a study states under `[train]` takes effect or is refused, and what it leaves out suits the rest."""

import optax
import pytest

from tests.helpers import transformer_cells
from xorjax import InputError
from xorjax.minimal import fit
from xorjax.runner.options import load_study
from xorjax.study import describing

STUDY = {"task": {"name": "copy", "length": 2, "train_size": 40, "test_size": 10}, "model": {"kind": "decoder"}}


def cells(cases=(), **settings):
    return load_study(STUDY | {"case": list(cases)}, settings).cells


def with_own_betas(learning_rate):
    return optax.adam(learning_rate, 0.9, 0.999)


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (50, 25), (199, 99), (200, 100), (5000, 100)])
def test_the_default_warm_up_is_at_most_half_of_the_training(steps, warmup):
    (default,), (stated,), (former,) = (cells(steps=steps, **own) for own in ({}, {"warmup": warmup}, {"warmup": 100}))
    assert (default.train.warmup, default.id, list(describing.warnings_of(default))) == (warmup, stated.id, [])
    assert (former.train.warmup, former.id == default.id) == (100, steps >= 200)


@pytest.mark.parametrize(("steps", "warmup"), [({}, 500), ({"steps": 100_000}, 4000)])
def test_a_preset_shortens_its_warm_up_and_keeps_the_peak_of_the_paper(steps, warmup):
    (cell,) = cells(preset="base", **steps)
    assert (cell.train.warmup, cell.train.learning_rate) == (warmup, pytest.approx((512 * 4000) ** -0.5))


@pytest.mark.parametrize("late", [{"warmup": 1001}, {"curriculum": [[0, 2], [1000, 3]]}])
def test_what_only_the_default_steps_would_cut_short_is_refused(late):
    with pytest.raises(InputError, match=f"train.{next(iter(late))} needs more .* Set train.steps"):
        cells(**late)
    assert list(describing.warnings_of(cells(**late, steps=1000)[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimiser": "sgd", "beta2": 0.5}, "train.beta2 = 0.5 would have no effect, since optimiser 'sgd'"),
        ({"optimiser": ["sgd", "lion"], "epsilon": 0.1}, "train.epsilon = 0.1 would have no effect"),
        ({"cases": [{"beta2": 0.6}, {"optimiser": "sgd", "beta2": 0.5}]}, "train.beta2 = 0.5 would have no effect"),
        ({"no_decay": ["bias", "embeding"]}, "train.no_decay: 'embeding' names no tensor.*Did you mean 'embedding'"),
        ({"no_decay": ["decoder.7"]}, "'decoder.7' names no tensor"),
        ({"optimiser": "muon", "no_muon": ["nowhere"]}, "train.no_muon: 'nowhere' names no tensor"),
        ({"optimiser": "muon", "muon_tensors": ["q.b"]}, "train.muon_tensors: 'q.b' names no tensor"),
    ],
)
def test_what_no_cell_would_use_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        cells(**settings)


def test_a_key_or_a_name_may_be_for_some_cells_only():
    assert len(cells(optimiser=["adam", "sgd"], beta2=0.5, layers=[1, 2], no_decay=["decoder.1"])) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "optimisers", "message"),
    [
        ({"beta2": 0.98}, ["adam", with_own_betas], "train.beta2 = 0.98 would not reach optimiser 'with_own_betas'"),
        ({"beta2": 0.5, "b2": 0.6}, [optax.adamw], "train.beta2 = 0.5 would have no effect.*has b2 = 0.6"),
    ],
)
def test_a_setting_that_a_plug_in_would_ignore_is_refused(train, optimisers, message):
    with pytest.raises(InputError, match=message):
        transformer_cells(train=train, optimiser=optimisers)


@pytest.mark.slow
def test_further_training_fits_the_warm_up_and_asks_for_a_plug_in_optimiser():
    config = {"kind": "decoder", "layers": 1, "d_model": 4, "heads": 1, "length": 2, "train_size": 40, "warmup": 100}
    model = fit("copy", config=config | {"optimiser": optax.adamw, "beta2": 0.5}, seeds=1, steps=2)
    with pytest.raises(InputError, match=r"trained with the optimiser 'adamw'.*config=\{'optimiser'"):
        fit(init=model)
    assert fit(init=model, config={"optimiser": "sgd"}, steps=6)._spec.train.warmup == 3
