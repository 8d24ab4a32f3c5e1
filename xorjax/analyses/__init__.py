"""What is worked out from trained runs: proofs, searches, knock-outs, diagnostics and comparisons."""
