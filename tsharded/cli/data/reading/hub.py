"""Downloads the files of a dataset on the Hugging Face hub, into the hub's cache.

Our own readers then read them. `datasets` would guess the types of values in JSON and CSV.
"""

from collections.abc import Iterator
from pathlib import Path

from tsharded.cli.data.reading.splits import Selection, choose_files
from tsharded.cli.errors import UserError, first_line

_TIMEOUT = 5  # Seconds for the first answer. The name may only be a mistyped file's.


def files_on_hub(selection: Selection) -> Iterator[tuple[Path, str]]:
    """Yield each file's path in the cache, and its name for messages."""
    import huggingface_hub

    name = selection.name
    try:
        info = huggingface_hub.HfApi().dataset_info(name, timeout=_TIMEOUT)
    except huggingface_hub.errors.RepositoryNotFoundError as error:
        raise UserError(
            f"cannot read {name}: there is no such file or folder, and no such dataset on the hub. "
            "Check its name. For a private dataset, run `hf auth login`."
        ) from error
    except Exception as error:  # The hub's client has many kinds, and so has its HTTP library.
        raise UserError(
            f"cannot read {name}: there is no such file or folder, and the hub could not be asked "
            f"({first_line(error)}). Check its name. To work offline, name a folder that `hf "
            "download --repo-type dataset --local-dir` has filled."
        ) from error

    names = [file.rfilename for file in info.siblings or ()]
    configurations = info.card_data.get("configs") if info.card_data else None
    for file in choose_files(selection, names, configurations):
        try:
            path = huggingface_hub.hf_hub_download(
                name, file, repo_type="dataset", revision=info.sha
            )
        except Exception as error:
            raise UserError(
                f"cannot download {name}/{file}: {first_line(error)}. For a gated dataset, accept "
                "its terms on the hub and run `hf auth login`."
            ) from error
        yield Path(path), f"{name}/{file}"
