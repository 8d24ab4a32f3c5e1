"""`xorjax compare`: the statistics and the report for runs that were made elsewhere."""
