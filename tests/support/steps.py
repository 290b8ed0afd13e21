"""What an engine hands to the pipeline, for tests of the engine's own side."""

from contextlib import contextmanager
from copy import copy
from unittest.mock import patch

from tokenway.pipeline.generation import Generation


@contextmanager
def noted_steps():
    """Yields a list that gets the steps of every gateway in this process, but for lone tokens."""
    steps, receive = [], Generation.receive

    def note(generation, step):
        steps.append(copy(step))
        return receive(generation, step)

    with patch.object(Generation, "receive", note):
        yield steps
