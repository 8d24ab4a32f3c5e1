from xorjax.analyses.proofs import judge as judge
