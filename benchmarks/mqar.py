"""Multi-query associative recall as Zoology lays it out (Arora et al. 2023), written as a task for a study file."""

FILLER = 0
# A query's chance of standing in the nth free place falls as this power of n.
POWER = 0.99


def mqar(rng, length=64, pairs=4, symbols=8192):
    """Lists pairs of a key and a value, and then repeats each key among fillers, where its value is the target.

    The keys come from the lower half of the symbols, and the values from the upper half.
    """
    keys = rng.sample(range(FILLER + 1, symbols // 2), pairs)
    values = rng.sample(range(symbols // 2, symbols), pairs)
    tokens = [token for pair in zip(keys, values, strict=True) for token in pair]
    free_places = range(len(tokens), length - 1, 2)
    tokens += [FILLER] * (length - len(tokens))

    # Taking the places with the shortest waits draws them by their chances, without replacement.
    waits = {place: rng.expovariate(n**-POWER) for n, place in enumerate(free_places, 1)}
    places = sorted(waits, key=waits.get)[:pairs]

    targets = [None] * length
    for place, key, value in zip(places, keys, values, strict=True):
        tokens[place] = key
        targets[place] = value
    return tokens, targets
