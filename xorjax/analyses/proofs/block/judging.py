from xorjax.analyses.proofs import judge as judge
from xorjax.analyses.proofs import retry_seeds as retry_seeds
