from xorjax.analyses.proofs.heads_prover import disjoint_certificates as disjoint_certificates
from xorjax.analyses.proofs.heads_prover import monomials as monomials
