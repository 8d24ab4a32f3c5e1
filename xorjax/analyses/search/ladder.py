from xorjax.analyses.search.smallest import search as search
