"""A user's `credential_provider`: calling it, and taking it along to a worker process."""

import os
import pickle
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

Credential = dict[str, Any]
"""As obstore takes one: keys or a token, and `expires_at`."""
Renew = Callable[[], Credential | Coroutine[None, None, Credential]]


def call_provider(renew: Renew) -> Credential:
    import asyncio

    new = renew()
    return dict(asyncio.run(new) if isinstance(new, Coroutine) else new)


def portable(options: Mapping[str, Any]) -> dict[str, object]:
    """The options, with any `credential_provider` in a form that every pickler takes."""
    found = {k: portable(v) if isinstance(v, Mapping) else v for k, v in options.items()}
    if callable(renew := options.get("credential_provider")):
        found["credential_provider"] = _Pickled(renew)
    return found


class _Pickled:
    """Unpickles as a copy of a provider, which may be a closure, or else as a line to it."""

    def __init__(self, renew: Renew) -> None:
        import cloudpickle

        try:
            self._bytes = cloudpickle.dumps(renew)
        except Exception:  # A session holds locks and connections.
            if (key := (os.getpid(), id(renew))) not in _LENT:
                _LENT[key] = pickle.dumps(_Lent(renew))
            self._bytes = _LENT[key]

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._bytes,)


class _Lent:
    """Asks the process that has the provider. It serves workers on the same machine."""

    def __init__(self, renew: Renew) -> None:
        from multiprocessing.connection import Listener

        self.config, self._key = getattr(renew, "config", None), os.urandom(32)
        listener = Listener(authkey=self._key)
        self._address = listener.address

        def serve() -> None:
            while True:
                with suppress(Exception), listener.accept() as worker:
                    try:
                        worker.send(call_provider(renew))
                    except Exception as error:
                        worker.send((type(error).__name__, str(error)))

        threading.Thread(target=serve, name="agnoload-credentials", daemon=True).start()

    def __call__(self) -> Credential:
        from multiprocessing import connection

        try:
            with connection.Client(self._address, authkey=self._key) as lender:
                answer: Credential | tuple[str, str] = lender.recv()
        except (OSError, EOFError):
            raise RuntimeError(
                "the credential_provider cannot be pickled, and the process that has it is gone "
                "or on another machine. Pass a function that makes its own session"
            ) from None
        if isinstance(answer, tuple):  # The name of its class says whether an error may pass.
            raise type(answer[0], (Exception,), {})(answer[1])
        return answer


_LENT: dict[tuple[int, int], bytes] = {}  # By process and provider, which its thread keeps alive.
