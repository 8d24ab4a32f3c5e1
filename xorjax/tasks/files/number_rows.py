from xorjax.tasks.files.in_memory import given_table as given_table  # FORWARD
from xorjax.tasks.files.records import read_number_inputs as file_table  # noqa: F401  FORWARD
