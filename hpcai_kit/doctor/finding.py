from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warn", "fail"]
    detail: str
    remedy: str = ""  # for all but "ok"
