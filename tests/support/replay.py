"""A memory for tests of replay that need no gateway."""

from tokenway.pipeline.samples import Memory


class OneTurn(Memory):
    sample = sequence = None

    def samples(self, key):
        return [self.sample] if self.sample and self.sample.key == key else []

    def ids(self, sample):
        return self.sequence[: -1 if sample.stop_id is not None else None]
