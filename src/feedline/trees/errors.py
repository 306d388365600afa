"""XGBoost's errors, as feedline's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from xgboost.core import XGBoostError

from feedline.errors import FeedlineError


@contextmanager
def translate_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except XGBoostError as error:
        raise FeedlineError(f"{operation}: XGBoost says: {short_message(error)}") from error


def short_message(error: Exception) -> str:
    """The message without its time, source line and native stack, which stay in the cause."""
    text = str(error).partition("Stack trace:")[0]
    return re.sub(r"\[\d\d:\d\d:\d\d\] \S+:\d+: ", "", text).strip()
