"""The report's figures. Importing any of these modules loads Matplotlib."""
