"""Handing tensors to processes that know only a name."""

from ._native import Publisher, Subscriber


def publish(name: str, tree: object) -> Publisher:
    """Publishes a copy of `tree` under `name`, as version 1, for any process of this user on this machine.

    `tree` is made of arrays and plain data, such as a `state_dict()`. Keep the result: the name is
    yours until that is closed or collected, or this process ends. Raises `FileExistsError` if it is taken.
    """
    publisher = Publisher._open(name)
    try:
        publisher.update(tree)
    except BaseException:
        publisher.close()
        raise
    return publisher


def attach(name: str, timeout: float | None = None, device: object = None) -> Subscriber:
    """Attaches to what is published under `name`.

    Raises `FileNotFoundError` if nothing is, after waiting up to `timeout` seconds if that is given.
    With `device`, tensors that lie elsewhere arrive there as copies. NumPy arrays stay on the host.
    """
    return Subscriber._open(name, timeout, device, True)
