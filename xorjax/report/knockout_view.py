from xorjax.analyses.knockouts.summary import METHODS as METHODS  # FORWARD
from xorjax.analyses.knockouts.summary import KnockoutView as KnockoutView  # FORWARD
