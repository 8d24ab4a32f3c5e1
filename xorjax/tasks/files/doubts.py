from xorjax.tasks.files.text import lenient_reading as guessing  # noqa: F401  FORWARD
from xorjax.tasks.files.text import refuse_guess as doubt  # noqa: F401  FORWARD
