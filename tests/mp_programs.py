"""Programs written for `torch.multiprocessing`, which run unchanged on ours. Each returns what it saw, as plain data."""

import contextlib
import os
import signal
import sys
import traceback

import torch

from helpers import PATIENCE

ROUTES = ["Queue", "JoinableQueue", "SimpleQueue", "Pipe"]


def make_route(context, name):
    """The end that receives, and the end that sends."""
    return context.Pipe(False) if name == "Pipe" else [getattr(context, name)()] * 2


def send(end, message):
    (getattr(end, "put", None) or end.send)(message)


def receive(end):
    return (getattr(end, "get", None) or end.recv)()


# What the peer keeps between calls.
kept = {}


def _serve(orders, routes, arguments):
    torch.set_num_threads(1)
    kept.update(arguments)
    for name in iter(orders.get, None):
        requests, replies = routes[name]
        function, args = receive(requests)
        try:
            # PyTorch needs the sender of a CUDA tensor to keep it.
            kept["reply"] = reply = True, function(*args)
        except Exception:
            reply = False, traceback.format_exc()
        send(replies, reply)
        del function, args, reply


class Peer:
    """A process that runs functions, which go there and back by the route that is chosen."""

    def __init__(self, context, **arguments):
        self.route, self.orders, self.arguments = ROUTES[0], context.Queue(), arguments
        pairs = {name: (make_route(context, name), make_route(context, name)) for name in ROUTES}
        self.ends = {name: (there[1], back[0]) for name, (there, back) in pairs.items()}
        theirs = {name: (there[0], back[1]) for name, (there, back) in pairs.items()}
        self.process = context.Process(target=_serve, args=(self.orders, theirs, arguments), daemon=True)
        self.process.start()

    def __call__(self, function, *args):
        requests, replies = self.ends[self.route]
        self.orders.put(self.route)
        send(requests, (function, args))
        succeeded, result = receive(replies)
        assert succeeded, result
        return result

    def close(self):
        self.orders.put(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0


def settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def keep(name, value):
    kept[name] = value


def add(name, amount):
    """Returns what it found."""
    found = kept[name].tolist()
    with torch.no_grad():
        kept[name] += amount
    settle()
    return found


def make(name, device):
    kept[name] = torch.zeros(3, device=device)
    return kept[name]


def identity(value):
    return value


def summary(tensor):
    place = tensor.storage_offset(), tensor.stride(), tensor.untyped_storage().nbytes(), str(tensor.device)
    return type(tensor).__name__, str(tensor.dtype), tensor.requires_grad, tensor.is_leaf, *place, tensor.tolist()


def summaries(tensors):
    return [summary(tensor) for tensor in tensors]


def mailbox(peer, device):
    mine = torch.zeros(3, device=device)
    peer(keep, "mine", mine)
    theirs, seen = peer(make, "theirs", device), []
    for _ in range(3):
        for name, tensor in [("mine", mine), ("theirs", theirs)]:
            tensor += 1
            settle()
            seen += [peer(add, name, 10), tensor.tolist(), tensor.is_shared()]
    return seen


def shares_a_storage_with(name, tensor):
    return kept[name].untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr(), tensor.is_set_to(kept[name])


def views_made_before_sending(peer, device):
    base = torch.arange(24.0, device=device)
    views = [base.view(4, 6).T, base[5:], base.detach(), base.view(torch.int32)[::2], base[3].expand(2, 2)]
    sent = base[2:14].view(3, 4)[:, 1]
    peer(keep, "view", sent)
    seen = [peer(add, "view", 100), summaries([base, sent, *views]), peer(summaries, views)]
    base.neg_()
    settle()
    return [*seen, peer(add, "view", 0), peer(shares_a_storage_with, "view", sent)]


def kinds(peer, device):
    parameter = torch.nn.Parameter(torch.ones(2, device=device))
    tensors = [
        parameter,
        torch.nn.Parameter(torch.ones(2, device=device), requires_grad=False),
        torch.ones(2, device=device, requires_grad=True),
        torch.tensor(3, device=device),
        torch.ones(0, 3, device=device),
        torch.ones(1, 2, 2, 2, device=device).contiguous(memory_format=torch.channels_last),
        *(torch.ones(3, device=device).to(dtype) for dtype in [torch.bool, torch.bfloat16, torch.complex64]),
    ]
    return peer(summaries, tensors), peer(are_one, parameter, parameter)


def are_one(first, second):
    return first is second


def unmovable(peer, device):
    """Tensors with a user that could not follow them into our memory."""
    weight = torch.ones(3, device=device, requires_grad=True)
    result = weight.exp()
    result.sum().backward(retain_graph=True)
    whole = torch.ones(3, device=device)
    storage, seen = whole.untyped_storage(), []
    for tensor in [result.detach(), weight.grad, whole]:
        peer(keep, "stuck", tensor)
        peer(add, "stuck", 1)
        seen.append(tensor.tolist())
    return [*seen, result.tolist(), weight.grad.tolist(), storage.tolist()]


def hogwild_data(device):
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0)).to(device)
    return inputs, inputs @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]], device=device)


def train(model, steps):
    inputs, targets = hogwild_data(model.weight.device)
    for _ in range(steps):
        model.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
    settle()


def linear(device):
    torch.manual_seed(0)
    return torch.nn.Linear(4, 1).to(device)


def train_the_argument(steps):
    train(kept["model"], steps)


def process_arguments(peer, device):
    """The peer was started with a model. The two train it in turns, so the result is exact."""
    model = peer.arguments["model"]
    for _ in range(2):
        peer(train_the_argument, 3)
        train(model, 3)
    return summaries(model.parameters())


PEER_PROGRAMS = [mailbox, views_made_before_sending, kinds, unmovable, process_arguments]


def hogwild(pool, device, share_first):
    """Two workers train one model at once, with no lock."""
    model = linear(device)
    if share_first:
        model.share_memory()
    pool.starmap(train, [(model, 200)] * 2, chunksize=1)
    return [round(weight, 2) for weight in model.weight.flatten().tolist()]


def double(tensor):
    result = tensor * 2
    kept.setdefault("results", []).append(result)
    return result


def fill(tensor, value):
    tensor.fill_(value)
    settle()


def fail(tensor):
    raise ValueError(f"bad {tensor.tolist()}")


def map_family(pool, device):
    def tensors():
        made = [torch.full((2,), float(i), device=device) for i in range(5)]
        kept.setdefault("arguments", []).extend(made)
        return made

    results = [
        [pool.apply(double, tensors()[1:2]), pool.apply_async(double, kwds={"tensor": tensors()[2]}).get(PATIENCE)],
        pool.map(double, tensors()),
        pool.map_async(double, tensors(), 2).get(PATIENCE),
        list(pool.imap(double, iter(tensors()))),
        sorted(pool.imap_unordered(double, tensors(), 2), key=torch.sum),
        pool.starmap(double, zip(tensors())),
        pool.starmap_async(double, zip(tensors())).get(PATIENCE),
    ]
    table, errors = torch.zeros(6, 2, device=device), []
    pool.starmap(fill, zip(table, range(6), strict=True))
    pool.apply_async(fail, tensors()[3:4], error_callback=errors.append).wait(PATIENCE)
    return [summaries(each) for each in results], table.tolist(), repr(errors)


def _ranked(rank, table, ending):
    fill(table[rank], rank + 1)
    if rank == len(table) - 1:
        if ending == "raise":
            raise ValueError("no luck")
        if ending == "exit":
            sys.exit(3)
        if ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)


def launch(start, ending, device, nprocs, **options):
    table, error = torch.zeros(nprocs, 2, device=device), None
    if options.get("start_method") == "fork":
        table.share_memory_()
    try:
        start(_ranked, (table, ending), nprocs, **options)
    except Exception as raised:
        error = raised
    facts = [getattr(error, name, None) for name in ["error_index", "exit_code", "signal_name"]]
    # The others may have been ended before they wrote.
    return type(error), str(error), facts, (table if error is None else table[-1]).tolist()


@contextlib.contextmanager
def fallbacks():
    """Gives a list, which afterwards holds how many sends here used PyTorch's export."""
    import tensorferry as ferry

    before, count = ferry.stats()["fallback_sends"], []
    yield count
    count.append(ferry.stats()["fallback_sends"] - before)
