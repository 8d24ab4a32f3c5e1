import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import cpu_trainer, loss_and_gradient, one_run, transformer_cells
from tests.models import ascender_reference as reference
from tests.tiers import tiered
from xorjax import InputError
from xorjax.core.runs import STEP_LOSS
from xorjax.models import LogitBias
from xorjax.parts.attention.scores import dense
from xorjax.parts.biases import LOGIT_BIASES
from xorjax.parts.biases.ascender import TERMS
from xorjax.plugins import layer_checks, layer_probes
from xorjax.plugins.binding import with_options
from xorjax.plugins.layer_probes import LayerSizes
from xorjax.training.planning import make_group

SIZES = LayerSizes(d_model=12, heads=2, d_k=6, d_v=6, max_length=32)
TOKENS = 10
MASKS = (np.tri(TOKENS, dtype=bool), np.broadcast_to(np.arange(TOKENS) < 8, (TOKENS, TOKENS)))
PROJECTION = np.random.default_rng(5).normal(size=(12, 6)).astype(np.float32) * 12**-0.5
BETAS = {
    "beta_alignment": np.float32([1, -2]),
    "beta_separation": np.float32([3, -1]),
    "beta_cohesion": np.float32([1, 2]),
}
DISTANCES, NEIGHBOURHOODS = ("latent", "cosine", "position"), ("knn", "radius", "hybrid")


def bound(**options):
    return with_options(LOGIT_BIASES.find("ascender"), options)


def computed(inputs, **options):
    """The terms and maps under each of the masks."""

    def one(visible):
        maps, params = {}, BETAS | {"projection": PROJECTION}
        arguments = inputs._replace(visible=visible)._asdict()
        terms = LOGIT_BIASES.call(bound(**options), arguments, {}, lambda name, _: params[name], maps)
        return {name: dense(term) for name, term in terms.items()} | maps

    return jax.device_get(jax.jit(jax.vmap(one))(np.array(MASKS)))


@pytest.mark.slow
@pytest.mark.parametrize(("distance", "neighbourhood"), list(itertools.product(DISTANCES, NEIGHBOURHOODS)))
def test_each_term_matches_the_loops(distance, neighbourhood):
    inputs = layer_probes.probe_inputs(SIZES, TOKENS)
    # Repeated tokens tie, and a zero has no direction.
    inputs.x[[4, 6]], inputs.x[5], inputs.k[:, 2] = inputs.x[1], 0 if distance != "cosine" else inputs.x[5], 0
    z = (inputs.x.astype(float) @ PROJECTION).reshape(TOKENS, 2, 3).swapaxes(0, 1)
    numbers = {
        "neighbours": 3,
        "radius": 2.0 if distance == "position" else 0.9,
        "tau": 2.0,
        "delta": 0.1,
        "kappa": 1.5,
    }
    options = {"distance": distance, "neighbourhood": neighbourhood, **numbers}
    for heading, standardize in (("key", False), ("value", False), ("embedding", False), ("key", True)):
        ours = computed(inputs, heading=heading, standardize=standardize, **options)
        for (m, visible), head in itertools.product(enumerate(MASKS), range(2)):
            u = {"key": inputs.k, "value": inputs.v, "embedding": z}[heading][head].astype(float)
            expected = reference.flock(z[head], u, visible, **options)
            np.testing.assert_array_equal(ours["neighbourhood"][m, head], expected["neighbourhood"])
            for name in TERMS:
                term = reference.standardized(expected[name], visible) if standardize else expected[name]
                wanted = BETAS[f"beta_{name}"][head] * term
                np.testing.assert_allclose(
                    ours[name][m, head][visible], wanted[visible], atol=2e-3 if standardize else 3e-5
                )


def test_the_positional_form_matches_the_loops_and_is_clipped():
    inputs = layer_probes.probe_inputs(SIZES, TOKENS)
    ours = computed(inputs, form="positional")
    for head in range(2):
        expected = reference.positional(inputs.q[head], inputs.k[head])
        weighted = {name: BETAS[f"beta_{name}"][head] * term for name, term in expected.items()}
        for name, term in weighted.items():
            np.testing.assert_allclose(ours[name][0, head], term, atol=1e-5)
        np.testing.assert_allclose(sum(ours.values())[0, head], sum(weighted.values()).clip(-2, 2), atol=1e-5)
    assert np.abs(ours["clipping"]).max() > 0.1


# Every pair of values of two options occurs.
COVER = [
    {"distance": d, "neighbourhood": n, "heading": ("key", "value", "embedding")[(i + j) % 3], "standardize": i == j}
    for (i, d), (j, n) in itertools.product(enumerate(DISTANCES), enumerate(NEIGHBOURHOODS))
]
EDGES = [{"form": "positional", "standardize": True}, {"neighbourhood": "radius", "radius": 0.0}]


@pytest.mark.parametrize("options", tiered([*COVER, *EDGES], slow=[*COVER[::4], *EDGES]), ids=str)
def test_no_option_leaks_or_has_a_gradient_that_is_not_finite(options):
    assert "no leak" in layer_checks.check(bound(neighbours=4, **options), {}, SIZES)


@pytest.mark.parametrize("distance", DISTANCES)
def test_default_radii_leave_neighbourhoods_neither_empty_nor_full(distance):
    shown = computed(layer_probes.probe_inputs(SIZES, TOKENS), distance=distance, neighbourhood="radius")[
        "neighbourhood"
    ]
    assert 0.1 < shown[1, :, :8, :8].mean() < 0.75


def test_a_beta_at_zero_has_the_gradient_that_it_has_elsewhere():
    def total(betas):
        params = dict.fromkeys(BETAS, betas) | {"projection": PROJECTION}
        terms = LOGIT_BIASES.call(
            bound(), layer_probes.probe_inputs(SIZES, TOKENS)._asdict(), {}, lambda n, _: params[n]
        )
        return terms["separation"].sum()

    at_zero, below, above = jax.jit(jax.vmap(jax.grad(total)))(np.float32([[0, 0], [-1, -1], [2, 2]]))
    np.testing.assert_allclose([below, above], [at_zero, at_zero], rtol=1e-4)
    assert (at_zero < 0).all()


@pytest.mark.slow
def test_with_betas_fixed_at_zero_training_is_the_plain_models():
    cells = transformer_cells({"kind": "decoder", "beta": 0.0, "learn_betas": False}, logit_bias=["none", "ascender"])
    plain, biased = (t.best[0] for t in cpu_trainer(every_step=True).train(cells, [0], "table").values())
    np.testing.assert_allclose(biased["curves"][STEP_LOSS], plain["curves"][STEP_LOSS], rtol=1e-5)
    assert biased["metrics"]["exact_match"] == plain["metrics"]["exact_match"]


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, 8 * 4 + 6),
        ({"learn_betas": False}, 8 * 4),
        ({"separation": False, "cohesion": False}, 2),
        ({"form": "positional"}, 6),
        (dict.fromkeys(TERMS, False), 0),
    ],
)
def test_only_what_trains_is_counted(options, added):
    plain, biased = transformer_cells(options, logit_bias=["none", "ascender"])
    assert biased.num_params - plain.num_params == added


@pytest.mark.parametrize(
    "options", tiered([{}, {"learn_betas": False}, {"standardize": True}, {"form": "positional"}], slow=[{}])
)
def test_the_terms_are_masks_and_a_masked_term_is_an_absent_one(options):
    grid = {name: [True, False] for name in TERMS}
    cells = transformer_cells({"neighbours": 2, "logit_bias": "ascender"} | options, **grid)
    assert len({cell.static_key for cell in cells}) == 1
    shared = make_group(cells)
    # Each term alone, and none.
    for cell in (cell for cell in cells if sum(cell.settings[f"logit_bias.{name}"] for name in TERMS) < 2):
        masked, alone = loss_and_gradient(shared, cell), loss_and_gradient(make_group([cell]), cell)
        assert masked[2] == alone[2] == cell.num_params
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6), masked[:2], alone[:2])


def test_no_array_is_length_by_length_by_width():
    task = {"min_length": 64, "length": 64}
    (cell,) = transformer_cells({"logit_bias": "ascender", "d_model": 16}, {"batch_size": 2}, task)
    group = make_group([cell])
    run = one_run(group, cell)
    learner = group.learner(run, group.data())
    batch = learner.batch(jnp.int32(0))

    def sizes(program):
        for equation in program.eqns:
            yield from (math.prod(value.aval.shape) for value in equation.outvars)
            inner = (getattr(value, "jaxpr", value) for value in equation.params.values())
            yield from (size for part in inner if hasattr(part, "eqns") for size in sizes(part))

    program = jax.make_jaxpr(lambda params: jax.grad(learner.loss)(params, batch))(group.layout.split(run.initial))
    assert max(sizes(program.jaxpr)) == 2 * 2 * 64 * 64


@pytest.mark.slow
def test_as_a_flax_module_it_is_the_bias_of_jaxs_own_attention():
    inputs = layer_probes.probe_inputs(SIZES, TOKENS)
    x, (q, k, v), mask = inputs.x[None], (part.swapaxes(0, 1)[None] for part in inputs[1:4]), MASKS[0][None, None]
    module = LogitBias(options={"neighbours": 3, "cohesion": False})
    variables = module.init(jax.random.key(0), x, q, k, v, mask)
    assert set(variables["params"]) == {"projection", "beta_alignment", "beta_separation"}
    bias = module.apply({"params": BETAS | {"projection": PROJECTION}}, x, q, k, v, mask)
    terms = computed(inputs, neighbours=3)
    np.testing.assert_allclose(bias[0], terms["alignment"][0] + terms["separation"][0], atol=1e-5)

    def loss(variables):
        return jax.nn.dot_product_attention(q, k, v, module.apply(variables, x, q, k, v, mask), mask).var()

    with jax.numpy_rank_promotion("allow"):
        assert all(np.abs(grad).max() > 0 for grad in jax.tree.leaves(jax.jit(jax.grad(loss))(variables)))
    with pytest.raises(InputError, match="distance = 'far'"):
        LogitBias(options={"distance": "far"}).init(jax.random.key(0), x, q, k, v)
