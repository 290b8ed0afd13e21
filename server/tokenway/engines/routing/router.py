"""Sends a request where it costs least, in tokens:

    those of its prompt that the rank probably lacks
    + a part of the work that the rank has already
    - a credit, if the rank is the conversation's home

The weights were chosen with `benchmarks.routing.simulation`.
"""

from collections.abc import Collection
from weakref import WeakSet

from tokenway.engines.base import EngineRequest, PoolingRequest
from tokenway.engines.routing.homes import GUESSED_TRUST, POPULAR, Homes, Keys
from tokenway.engines.routing.prefixes import BLOCK
from tokenway.engines.routing.ranks import Rank, Ticket

MOST_PREFIXES, MOST_PREFIXES_OF_A_RANK = 1 << 19, 1 << 14
_USUAL_REPLY = 256
_DECODING, _CONTEXT_WEIGHT = 2 * _USUAL_REPLY, 1 / 8
"""The work of a usual reply. Its prompt adds to that, since every step reads it."""
_DECODING_WEIGHT, _PREFILL_WEIGHT = 1 / 8, 1 / 32
"""Work only delays a request, and a prefill briefly. A prefix computed again is lost to all."""
_OVERLOAD_FACTOR, _OVERLOAD_MARGIN = 1.25, 6144
"""Of the average decoding. What a rank has beyond that weighs in full."""
_RECENT_WEIGHT = 1 / 12
"""Of recent prefill. It evens out what the caches must hold, and ranks that are often idle."""
_RECENT_REQUESTS = 32
"""For each rank. After so many, recent prefill counts half."""
_CHEAPEST_COPY = 1 / 8
"""Of a popular prefix. If copies were free, every such prefix would end up in every cache."""
_HOME_BONUS, _TRUSTED_HOME_BONUS, _LAST_RANK_BONUS = 64, 512, 1024
"""They keep even a short conversation in its place while the work differs little."""
_MOST_GUESSED = 2048
"""Of a home's credit, so that a guess neither brings long prompts together nor moves one."""


class Router:
    def __init__(self) -> None:
        self._homes = Homes()
        self._ranks: WeakSet[Rank] = WeakSet()
        """All that have had a request."""
        self._requests = 0

    def place(self, request: EngineRequest | PoolingRequest, ranks: Collection[Rank]) -> Ticket:
        if isinstance(request, PoolingRequest):
            busyness = _busyness(ranks, _RECENT_WEIGHT)
            tokens = sum(len(input.ids) for input in request.inputs)
            return self._ticket(min(ranks, key=busyness.__getitem__), tokens)
        keys = Keys.of(request)
        rank, lacks, blocks = self._choose(keys, ranks)
        self._homes.note(keys, max(blocks.values()), rank)
        ticket = self._ticket(rank, lacks, _decoding(request))
        ticket.new_prefixes = keys.prefixes[blocks[rank] + 1 :]
        rank.prefixes.add([keys.turn, *keys.prefixes[1:]])
        return ticket

    def _choose(self, keys: Keys, ranks: Collection[Rank]) -> tuple[Rank, int, dict[Rank, int]]:
        """The rank, the tokens that it lacks, and the blocks that each contender has."""
        last = self._homes.last_turn(keys)
        last_rank = next((rank for rank in ranks if rank.name == last.rank), None) if last else None
        popular, forks = self._homes.popular_part(keys)
        home, trust = self._homes.home(keys, popular, ranks), self._homes.trust(keys, last)
        is_guess = trust <= GUESSED_TRUST or last_rank is not None

        # Work that is over is no reason to leave a prefix, or a trusted home.
        has_own_block = keys.tokens // BLOCK > popular and _with_more(keys, popular, ranks)
        is_new = not (last_rank or has_own_block)
        busyness = _busyness(ranks, _RECENT_WEIGHT * (1 - trust) * is_new)
        blocks = {
            rank: rank.prefixes.blocks_of(keys.prefixes) for rank in (home, last_rank or home)
        }
        rivals = ranks
        while rivals:  # Only a rank that has more of the prompt can cost less than an idler one.
            idlest = min(rivals, key=busyness.__getitem__)
            blocks[idlest] = idlest.prefixes.blocks_of(keys.prefixes)
            rivals = _with_more(keys, blocks[idlest], rivals)

        lacks = {rank: max(0, keys.tokens - count * BLOCK) for rank, count in blocks.items()}
        if last and last_rank and keys.last_turn in last_rank.prefixes:
            # The blocks miss the end of the last prompt, and all of it if an image has come since.
            lacks[last_rank] = min(lacks[last_rank], max(0, keys.tokens - last.tokens))

        def cost(rank: Rank) -> float:
            own = min(lacks[rank], max(0, keys.tokens - popular * BLOCK))
            # Others will use the copy of a popular prefix too.
            tokens = own + (lacks[rank] - own) * max(_CHEAPEST_COPY, POPULAR / forks)
            if rank is home:  # For what other gateways have sent there, or will.
                at_stake = min(tokens, _MOST_GUESSED) if is_guess else tokens
                tokens -= _HOME_BONUS + trust * (at_stake + _TRUSTED_HOME_BONUS)
            if rank is last_rank:
                tokens -= (1 - trust) * _LAST_RANK_BONUS
            return tokens + busyness[rank]

        rank = min(blocks, key=cost)
        return rank, lacks[rank], blocks

    def _ticket(self, rank: Rank, prefill: int, decoding: int = 0) -> Ticket:
        if rank not in self._ranks:
            self._ranks.add(rank)
            most = min(MOST_PREFIXES_OF_A_RANK, MOST_PREFIXES // len(self._ranks))
            for each in self._ranks:
                each.prefixes.limit(most)
        self._requests += 1
        if self._requests >= _RECENT_REQUESTS * len(self._ranks):
            self._requests = 0
            for each in self._ranks:
                each.recent_prefill //= 2
        return Ticket(rank, prefill, decoding)


def _decoding(request: EngineRequest) -> int:
    reply = min(request.sampling.max_tokens or _USUAL_REPLY, _USUAL_REPLY)
    share = max(reply / _USUAL_REPLY, 1 / 4)  # Even one token takes a place in a batch.
    return round(share * (_DECODING + _CONTEXT_WEIGHT * len(request.prompt)))


def _busyness(ranks: Collection[Rank], recent_weight: float) -> dict[Rank, float]:
    """What each rank's work adds to the cost of a request."""
    average = sum([rank.decoding for rank in ranks]) / len(ranks)
    limit = _OVERLOAD_FACTOR * average + _OVERLOAD_MARGIN
    return {
        rank: _PREFILL_WEIGHT * rank.prefill
        + _DECODING_WEIGHT * rank.decoding
        + (rank.decoding - limit if rank.decoding > limit else 0)
        + recent_weight * rank.recent_prefill
        for rank in ranks
    }


def _with_more(keys: Keys, blocks: int, ranks: Collection[Rank]) -> list[Rank]:
    """Those that have more blocks of the prompt."""
    longer = keys.prefixes[blocks + 1 : blocks + 2]
    return [rank for prefix in longer for rank in ranks if prefix in rank.prefixes]
