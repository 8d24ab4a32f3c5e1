from xorjax.tasks.truth_table import TableFormat as TableFormat  # FORWARD
from xorjax.tasks.truth_table import bit_rows as bit_rows  # FORWARD
from xorjax.tasks.truth_table import load_table as load_table  # FORWARD
from xorjax.tasks.truth_table import names_a_file as names_a_file  # FORWARD
from xorjax.tasks.truth_table import read_columns as read_columns  # FORWARD
from xorjax.tasks.truth_table import without_remarks as without_remarks  # FORWARD
