"""The command that starts Python on a node: the environment's own, or one in Apptainer or Singularity."""

import os
import shlex
import sys

from hpcai_kit.base.errors import UsageError
from hpcai_kit.launcher.sites import Site
from hpcai_kit.records import RunRecord


def python_command(record: RunRecord, site: Site) -> str:
    """As shell text. In a container it is the whole node server that runs there, and so every rank."""
    if site.container is None:
        return shlex.quote(site.python or sys.executable)
    image = os.path.expandvars(os.path.expanduser(site.container))
    if not os.path.exists(image):
        raise UsageError(f"The site's container {image} does not exist. Build or copy it first.")
    folders = [str(record.folder.parent), os.getcwd()]
    if any(mark in folder for folder in folders for mark in ",:"):
        raise UsageError(
            f"A container cannot bind a path with a comma or a colon in it: {' or '.join(folders)}."
        )
    words = [site.container_runtime, "exec", *(["--nv"] if record.info.device == "cuda" else [])]
    for bind in dict.fromkeys([*folders, *map(os.path.expandvars, site.container_binds)]):
        words += ["--bind", bind]
    # -s and -E: packages in the user's home, which is bound too, must not replace the image's.
    return shlex.join([*words, os.path.abspath(image), site.python or "python3", "-s", "-E"])
