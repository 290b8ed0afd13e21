"""Runs a model with transformers, for machines without vLLM or a GPU."""

from collections.abc import AsyncGenerator, Sequence

from tokenway.core.errors import SetupError
from tokenway.engines.base import Engine, EngineRequest, PoolingRequest, Step, Vector
from tokenway.engines.transformers.generator import Generator
from tokenway.engines.transformers.options import read_options
from tokenway.engines.transformers.worker import Worker


class TransformersEngine(Engine):
    takes_adapters = True
    _worker: Worker | None = None

    async def start(self) -> None:
        settings, options = self.settings, read_options(self.settings.engine_args)
        try:
            if self.model_format.purpose == "generate":
                self._generator = Generator(settings, self.model_format, options)
                self.takes_images = self._generator.takes_images
            else:  # Importing sentence-transformers takes seconds.
                from tokenway.engines.transformers.pooler import Pooler

                self._pooler = Pooler(settings, self.model_format, options)
        except ImportError as error:
            raise SetupError(f"{error}. Install tokenway's `local` extra.") from None
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load the weights of {settings.model!r}: {error}") from None
        self._worker = worker = Worker(options.most_running)
        self._run = worker.run

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()

    def problem(self) -> str | None:
        is_running = self._worker and self._worker.is_running
        return None if is_running else "The transformers engine has stopped."

    def generate(self, request: EngineRequest) -> AsyncGenerator[Step, None]:
        return self._run(self._generator.steps(request), request.priority)

    async def pool(self, request: PoolingRequest) -> Sequence[Vector]:
        (vectors,) = [v async for v in self._run(self._pooler.vectors(request), request.priority)]
        return vectors
