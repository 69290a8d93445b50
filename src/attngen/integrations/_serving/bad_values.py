"""Sends the kernels' reports of bad values to an engine's log, so that one request never stops the engine."""

import logging

import attngen

_logged: set[str] = set()


def log_bad_values(logger: logging.Logger) -> None:
    """From now on, reports are logged in place of being raised."""

    def log(error: attngen.BadValueError) -> None:
        if (message := str(error)) not in _logged:  # every layer of a step reports the same
            _logged.add(message)
            logger.error("attngen: %s. That request's results are not valid.", message)

    attngen.on_bad_value(log)


def poll_bad_values() -> None:
    """Takes the reports so far, without waiting. Call it once a step: a graph's replay makes no call."""
    attngen.check(wait=False)
    _logged.clear()
