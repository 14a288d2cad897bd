"""The termination status of a fit. Compiled code cannot raise, so failure is a value."""

import enum


class Status(enum.IntEnum):
    """The codes in `Solution.status`. Those below `NOT_CONVERGED` denote a usable fit.

    Attributes:
        CONVERGED: The search converged.
        BOUNDARY: The search converged with a parameter on its boundary, such as a zero variance.
        K_FALLBACK: The Hoerl–Kennard iteration for k diverged, so its first value is used.
        NOT_CONVERGED: The search ended before it met its tolerance.
        SEPARATED: The predictors separate the response, so no finite estimate exists.
        RANK_DEFICIENT: The data and the penalties do not determine every coefficient.
        INVALID_INPUT: An input is not finite or is outside its domain.
    """

    CONVERGED = 0
    BOUNDARY = 1
    K_FALLBACK = 2
    NOT_CONVERGED = 3
    SEPARATED = 4
    RANK_DEFICIENT = 5
    INVALID_INPUT = 6

    @property
    def label(self) -> str:
        """The name that `fit.status` shows, such as "not-converged"."""
        return self.name.lower().replace("_", "-")
