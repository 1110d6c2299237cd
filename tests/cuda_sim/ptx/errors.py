"""The one error of this package."""


class PtxError(RuntimeError):
    """The PTX has something that is not simulated, or a launch did what a GPU would not allow."""
