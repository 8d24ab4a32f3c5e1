from xorjax.analyses.proofs.block_prover import prove as prove
