from xorjax.store.collected import HeldRuns as HeldRuns  # FORWARD
