"""What tokpack raises for bad data and damaged files. A wrong argument raises `ValueError` or `TypeError`."""


class TokpackError(Exception):
    """The base of all of tokpack's own errors."""


class InputError(TokpackError):
    """An input is missing, damaged or holds a bad record."""


class TokenizerError(TokpackError):
    """A tokenizer or chat template cannot be found or loaded."""


class StoreError(TokpackError):
    """A store or token file is missing, damaged, unfinished or of a newer format."""


class PlanError(TokpackError):
    """A plan is damaged, or the documents cannot be packed as asked."""


class MismatchError(TokpackError):
    """A store, plan or state was made from other data or options than it is now used with."""


class WorkerError(TokpackError):
    """A function passed to `map` or `filter` raised, or a worker process died."""


class FileError(TokpackError, OSError):
    """The operating system refused a read or a write."""


class TokenLossWarning(UserWarning):
    """Some of the input is not in the output. The message has the counts."""
