"""Variables that must travel in a file.

No variable is ever given to a scheduler that would show it to other users, and the files are private to
their owner. So a secret that `is_secret` misses is still safe. It only keeps the obvious ones off the disk.
"""

import re
import shlex
from collections.abc import Mapping

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|(TOKEN|APIKEY|.PWD|(?<![A-Z])(PASS|KEY|AUTH))(?![A-Z])",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s]*:[^/\s]*@|password=", re.IGNORECASE)


def is_secret(name: str, value: str = "") -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))


def as_script(variables: Mapping[str, str]) -> str:
    """Bash lines that set these variables, and define the functions among them, such as `module`."""
    lines = []
    for name, value in variables.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:-]+)(%%|\(\))", name):
            lines.append(f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}")
        elif name.isidentifier() and name.isascii() and not is_secret(name, value):
            lines.append(f"export {name}={shlex.quote(value)} 2>/dev/null")  # UID and others are read-only
    return "\n".join(lines) + "\n"
