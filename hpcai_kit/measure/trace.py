"""Recording one step with PyTorch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from hpcai_kit import records


@contextmanager
def profiling(where: bool | str | Path, name: str) -> Iterator[Path]:
    """Gives the file that the trace will be written to: `where`, or with True one in the run's folder."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if isinstance(where, bool):
        path = (records.run_folder() or Path.cwd()) / f"trace-{name}-rank{rank}.json"
    else:
        path = Path(where).expanduser()
        path = path.with_stem(f"{path.stem}-rank{rank}") if ranks > 1 else path
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield path
    profiler.export_chrome_trace(str(path))
