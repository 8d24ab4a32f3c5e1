import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import xorjax
from tests.planted import TINY, planted_sweep
from tests.programs import program
from tests.report.studies import BLOCKS, NAMES, odd_tokens


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser):
    """Opens a report, with any of Playwright's options. The test fails if the page asks for more, or logs anything."""
    pages, addresses, requests, messages = [], set(), set(), []

    def opened(results, **options):
        page, address = browser.new_page(**options), (results.out / "report.html").as_uri()
        page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(error))
        pages.append(page)
        addresses.add(address)
        page.goto(address)
        return page

    yield opened
    for page in pages:
        page.close()
    assert ({url for url in requests if not url.startswith("data:")}, messages) == (addresses, [])


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    return xorjax.sweep.run(BLOCKS, out=tmp_path_factory.mktemp("blocks"), quiet=True)


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """The further down the list, the worse. The first case validates worst, and one run of the last diverges."""

    def outcome(cell, seeds):
        rank, jitter = round(cell.model.dropout * 100), np.random.default_rng(round(cell.model.dropout * 100))
        nll = np.where((seeds == 0) & (rank == 8), np.nan, abs(rank - 4) + 1)
        return nll, 0.95 - 0.1 * rank * (rank > 1) + jitter.normal(0, 0.01, len(seeds))

    task = {"name": odd_tokens, "train_size": 50, "test_size": 10, "threshold": 0.9}
    listed = [{"name": name, "dropout": rank / 100} for rank, name in enumerate(NAMES)]
    study = {"description": "<u>mine</u>", "seeds": 6, "task": task, "model": TINY["model"], "case": listed}
    return planted_sweep(study, outcome, tmp_path_factory.mktemp("cases"))


@pytest.fixture(scope="session")
def betas(tmp_path_factory):
    """Two seeds of a study with a baseline, betas, long names, wide sizes, and cells that solve and that do not."""

    def outcome(cell, seeds):
        beta, aligns = cell.settings["logit_bias.beta"], cell.settings["logit_bias.alignment"]
        return 2 - beta, 0.5 + beta * (0.45 if aligns else -0.2) + 0.01 * seeds

    names = {"alignment, and nothing else that might pull the tokens together": {"cohesion": False}}
    names["cohesion only"] = {"alignment": False}
    study = {
        "seeds": 2,
        "baseline": {"beta": 0.0},
        "task": TINY["task"],
        "model": {
            "kind": "encoder",
            "layers": 1,
            "d_model": 24,
            "d_ff": 8,
            "logit_bias": "ascender",
            "separation": False,
        },
        "grid": {"beta": [0.0, 1.0], "heads": [1, 2]},
        "case": [{"name": name} | changes for name, changes in names.items()],
    }
    return planted_sweep(study, outcome, tmp_path_factory.mktemp("betas"))
