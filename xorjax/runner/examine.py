from xorjax.runner.execute import _without_diagnostics as _without_diagnostics  # FORWARD
from xorjax.runner.execute import train_and_judge as examine_study  # noqa: F401  FORWARD
