"""Sums in a fixed format: a zero, then a, b and a + b, each as eleven digits with the least significant first."""

WIDTH = 11


def digits(number):
    return [number // 10**place % 10 for place in range(WIDTH)]


def padded_addition(rng):
    """Two numbers of up to ten digits. Each digit of the sum is asked for at the token before it."""
    a, b = rng.randrange(10**10), rng.randrange(10**10)
    prompt, answer = [0, *digits(a), *digits(b)], digits(a + b)
    return prompt + answer[:-1], [None] * (len(prompt) - 1) + answer
