"""The hidden folder that an export is written to, so that a failed one leaves the old model."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tsharded import files
from tsharded.desync import report_progress
from tsharded.pretrained.safetensors_io import weights_stem

MERGED = ".tsharded-merged"  # An empty file beside a model that has an adapter added in.

_PREFIX = ".tsharded-export-"
# Not the lock on the folder itself, which a background save to the same folder may be holding.
_LOCK = ".tsharded-export.lock"


@contextmanager
def staging_folder(folder: Path, is_adapter: bool) -> Iterator[Path]:
    """Keep other exports out of `folder`, and give a temporary folder inside it."""
    files.make_folder(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(files.lock_file(folder / _LOCK))
        except files.Locked:
            message = "another process is exporting there. Give each job a folder of its own"
            raise OSError(errno.EBUSY, message) from None
        _check_no_adapter_on_top(folder, is_adapter)
        # With the lock held, any other staging folder is that of an export that was killed.
        for leftover in folder.glob(f"{_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging


def _check_no_adapter_on_top(folder: Path, is_adapter: bool) -> None:
    """`from_pretrained` applies any adapter that it finds beside a model."""
    if not is_adapter and (folder / "adapter_config.json").exists():
        raise ValueError("it holds an adapter, which would be applied on top. Use another folder")
    if is_adapter and (folder / MERGED).exists():
        raise ValueError("it holds a merged model, to which this would be applied on top")


def publish(staging: Path, folder: Path) -> None:
    """Move the files of `staging` into `folder`, in place of the weights that were there.

    No single rename can switch several files. So the old weights go first, starting with their
    index, and the new index comes last. A reader may find no model, but never a mix of two.
    """
    new = sorted(path for path in staging.rglob("*") if path.is_file())
    for path in new:
        files.sync_file(path)
        report_progress()

    stems = {weights_stem(path.name) for path in new if path.parent == staging} - {None}
    if stems:
        # By name, an index sorts after the files that it lists.
        for old in sorted(folder.iterdir(), reverse=True):
            if weights_stem(old.name) in stems or old.name == MERGED:
                old.unlink()
        files.sync_folder(folder)

    weights = [path for path in new if weights_stem(path.name) is not None]
    others = [path for path in new if weights_stem(path.name) is None]
    for path in others + weights:
        target = folder / path.relative_to(staging)
        if path.name == "README.md" and target.exists():
            continue  # PEFT writes a blank model card, which must not replace the user's.
        files.make_folder(target.parent)
        files.rename(path, target)
        report_progress()
