"""The `xorjax` command, and `python -m xorjax.sweep`. Both load the rest only once they can be stopped cleanly."""

from xorjax.cli.stopping import stopping_on_signals


def main() -> None:
    with stopping_on_signals():
        from xorjax.cli.app import run_any

        run_any()


def sweep_main() -> None:
    with stopping_on_signals():
        from xorjax.cli.app import run_sweep

        run_sweep()
