"""What an engine hands to the pipeline, for tests of the engine's own side."""

from contextlib import contextmanager
from copy import copy
from unittest.mock import patch

from tokenway.pipeline.choice import Choice


@contextmanager
def noted_steps():
    """Yields a list that gets the steps of every gateway in this process, but for lone tokens."""
    steps, receive = [], Choice._note

    def note(choice, step):
        steps.append(copy(step))
        return receive(choice, step)

    with patch.object(Choice, "_note", note):
        yield steps
