"""The block: one attention on a truth table, small enough to prove things about."""
