"""Puts short rows together, so that a batch holds little padding."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from megaplug.data.rows import Row

Pack = list[Row]


def pack(rows: Sequence[Row], seq_len: int) -> list[Pack]:
    """Longest first, each row joins the fullest pack that has room. No row is cut or dropped."""
    packs: list[Pack] = []
    by_room: dict[int, list[Pack]] = defaultdict(list)
    rooms: list[int] = []  # the keys of by_room that have a pack, in order
    for row in sorted(rows, key=len, reverse=True):
        place = bisect.bisect_left(rooms, len(row))
        if place == len(rooms):
            room, chosen = seq_len, Pack()
            packs.append(chosen)
        else:
            room = rooms[place]
            chosen = by_room[room].pop()
            if not by_room[room]:
                del rooms[place]
        chosen.append(row)
        if not by_room[left := room - len(row)]:
            bisect.insort(rooms, left)
        by_room[left].append(chosen)
    return packs
