def corruptions(data, count, rng):
    """Copies of `data` that are cut short, have bytes changed, or have a run removed."""
    for index in range(count):
        damaged, position = bytearray(data), rng.randrange(len(data))
        if index % 4 == 0:
            del damaged[position:]
        elif index % 4 == 1:
            del damaged[position : position + rng.randint(1, 16)]
        else:
            for position in rng.sample(range(len(data)), rng.choice([1, 1, 4])):
                damaged[position] ^= rng.choice([1, 16, 128, rng.randint(1, 255)])
        yield bytes(damaged)
