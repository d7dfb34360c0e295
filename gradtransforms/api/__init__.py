"""The calls that users make, and the result that they return."""

from gradtransforms.api import result_pickles  # noqa: F401
