"""A program that reads lists of `vllm serve`'s flags, and says how many GPUs each takes on a node.

python gpus_needed.py OUTPUT.json < LISTS.json
"""

import json
import sys
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.config import ParallelConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


def gpus_needed(words):
    given = parser.parse_args(words)
    config = ParallelConfig(
        **{
            name: getattr(given, name)
            for name in ParallelConfig.__dataclass_fields__
            if name.endswith("_parallel_size")
        },
        distributed_executor_backend="mp",
    )
    if given.nnodes > 1:
        return config.world_size_across_dp // given.nnodes
    if given.data_parallel_rank is not None:
        return config.world_size
    return config.world_size * (given.data_parallel_size_local or given.data_parallel_size)


Path(sys.argv[1]).write_text(json.dumps(list(map(gpus_needed, json.load(sys.stdin)))))
