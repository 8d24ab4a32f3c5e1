from xorjax.runner.options import config_settings as config_settings  # FORWARD
from xorjax.runner.options import search_request as search_request  # FORWARD
from xorjax.runner.options import task_study as task_study  # FORWARD
