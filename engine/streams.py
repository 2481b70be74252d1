"""Seeded random streams that draw the same numbers on every machine."""

import math
from hashlib import sha256
from random import Random

from simledger.projections import portable


def derive_seed(seed: int, name: str) -> int:
    return int.from_bytes(sha256(f"{seed}/{name}".encode(errors="replace")).digest()[:16])


class Stream(Random):
    """`random.Random`, with normal and exponential draws that avoid the C library's `log`."""

    def gauss(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        while True:  # Marsaglia's polar method
            x, y = self.uniform(-1, 1), self.uniform(-1, 1)
            if 0 < (square := x * x + y * y) < 1:
                return mu + sigma * x * math.sqrt(-2 * portable.log(square) / square)

    def normalvariate(self, mu: float = 0.0, sigma: float = 1.0) -> float:
        return self.gauss(mu, sigma)

    def lognormvariate(self, mu: float, sigma: float) -> float:
        return portable.exp(self.gauss(mu, sigma))

    def expovariate(self, lambd: float = 1.0) -> float:
        return -portable.log(1 - self.random()) / lambd
