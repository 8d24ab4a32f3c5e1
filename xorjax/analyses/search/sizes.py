from xorjax.analyses.search.smallest import search_sizes as search_sizes
