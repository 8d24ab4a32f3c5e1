from xorjax.analyses.proofs.block_prover import refute as refute
