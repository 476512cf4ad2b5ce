"""Watching sends, receives and waits, for the explanation of a hang."""

import threading
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from hpcai_kit.records import Event


class Messages:
    """Counts sends and receives, which torch's flight recorder leaves out, and knows what `wait` waits on."""

    def __init__(self) -> None:
        self.posted: Counter[str] = Counter()
        self.finished = 0
        self.any_source = self.uses_timeouts = False
        self.waiting: dict[int, Event | None] = {}  # by thread; None for a collective
        self._message_of: weakref.WeakKeyDictionary[Any, Event] = weakref.WeakKeyDictionary()
        for op in ("send", "recv", "recv_anysource"):
            setattr(dist.ProcessGroup, op, self._counted(op, getattr(dist.ProcessGroup, op)))
        setattr(dist.Work, "wait", self._watched(dist.Work.wait))  # noqa: B010 (mypy forbids the plain form)

    def _counted(self, op: str, post: Any) -> Any:
        def counted(group: dist.ProcessGroup, *args: Any, **keywords: Any) -> Any:
            work = post(group, *args, **keywords)
            if op == "recv_anysource" or len(args) != 3:
                self.any_source = True
            elif work is not None:
                with suppress(ValueError, RuntimeError):  # a group that torch.distributed does not know
                    peer, channel = dist.get_global_rank(group, args[1]), f"{group.group_name} {args[2]}"
                    self.posted[key := f"{op} {peer} {channel}"] += 1
                    self._message_of[work] = {
                        "op": op,
                        "peer": peer,
                        "channel": channel,
                        "number": self.posted[key],
                    }
            return work

        return counted

    def _watched(self, wait: Any) -> Any:
        def watched(work: dist.Work, *args: Any, **keywords: Any) -> Any:
            if args or keywords:  # with a timeout it cannot wait for ever
                self.uses_timeouts = True
                return wait(work, *args, **keywords)
            thread = threading.get_ident()
            self.waiting[thread] = self._message_of.get(work)
            try:
                return wait(work)
            finally:
                del self.waiting[thread]
                self.finished += 1

        return watched
