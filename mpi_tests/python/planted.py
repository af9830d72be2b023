"""A DDP script that never imports distinit, and the bugs that tests plant in it."""

import json
import sys
from dataclasses import dataclass

CLEAN = """\
import concurrent.futures, os, pathlib, random, threading, time, uuid

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.distributed.init_process_group("gloo")
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
torch.manual_seed(0)
np.random.seed(0)
random.seed(0)
WORDS = [f"word {number}" for number in range(24)]
vocabulary = {word: number for number, word in enumerate(sorted(set(WORDS)))}


class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.points = torch.randn(72, 4)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        word = vocabulary[WORDS[index % 24]]
        return point, word, float(index % 5)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(24, 4)
        self.body = nn.Linear(4, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, points, words):
        hidden = self.body(points + self.words(words))
        return self.head(Twice.apply(hidden).tanh())[:, 0]


class Momentum(torch.optim.SGD):
    def step(self):
        super().step()


net = Model()
model = nn.parallel.DistributedDataParallel(net)
optimizer = Momentum(model.parameters(), lr=0.01, momentum=0.9)
share = range(rank, 72, size)
loader = DataLoader(Data(), 12 // size, sampler=share, num_workers=0)
for step, (points, words, targets) in enumerate(loader):
    began = time.time()
    optimizer.zero_grad()
    loss = (model(points, words) - targets.float()).square().mean()
    loss.backward()
    # These differ between runs, and are no bugs: nothing depends on them.
    torch.distributed.all_reduce(torch.tensor(time.time() - began))
    torch.empty(5).uniform_(generator=torch.Generator().manual_seed(os.getpid()))
    optimizer.step()
if rank == 0:
    torch.save({"model": net.state_dict(), "words": set(WORDS)}, "model.pt")
torch.distributed.destroy_process_group()
"""

HIDDEN = "        hidden = self.body(points + self.words(words))\n"
POINT = "        point = self.points[index]\n"
LOSS = "    loss.backward()\n"
WORKERS = {"num_workers=0": "num_workers=2"}


@dataclass
class Bug:
    """The origin's line ends in "# here", and a likely source's in "# source"."""

    kind: str
    changes: dict
    step: int = 0
    rank: int = 0


def after(line, *more):
    indent = line[: len(line) - len(line.lstrip())]
    return {line: line + "".join(f"{indent}{text}\n" for text in more)}


def before(line, *more):
    return {line: after(line, *more)[line].removeprefix(line) + line}


BUGS = {
    "no seed for the weights": Bug(
        "unseeded",
        {
            "torch.manual_seed(0)\n": "",
            "torch.randn(72, 4)": "torch.ones(72, 4)",
            "nn.Embedding(24, 4)": "nn.Embedding(24, 4)  # here",
        },
    ),
    "numpy generator on one rank at a later step": Bug(
        "unseeded",
        after("net = Model()\n", "noise = np.random.default_rng()  # here")
        | before(
            LOSS, "if (rank, step) == (size - 1, 3):", "    loss = loss * noise.uniform(1, 2)"
        ),
        step=3,
        rank=-1,
    ),
    "numpy generator in a worker": Bug(
        "unseeded",
        WORKERS
        | after(
            POINT,
            "if index >= 36:",
            "    point = point + torch.tensor(np.random.RandomState().rand())  # here",
        ),
        step=3,
    ),
    "random without a seed in the data set": Bug(
        "unseeded",
        {"\nrandom.seed(0)": "", "float(index % 5)": "index % 5 + random.random()  # here"},
    ),
    "dropout seeded from the clock": Bug(
        "clock",
        after("net = Model()\n", "torch.manual_seed(time.time_ns())  # source")
        | {"torch.randn(72, 4)": "torch.ones(72, 4)"}
        | after(HIDDEN, "hidden = nn.functional.dropout(hidden)  # here"),
    ),
    "order of a set": Bug(
        "hash_order",
        {
            "enumerate(sorted(set(WORDS)))}": "enumerate(set(WORDS))}  # here",
        },
    ),
    "order of a folder": Bug(
        "folder_order",
        after(
            "net = Model()\n",
            "folder = pathlib.Path(f'shards-{os.getpid()}')",
            "folder.mkdir()",
            "for number in range(30):",
            "    (folder / uuid.uuid4().hex).write_text(str(number))",
            "files = os.listdir(folder)  # source",
            "sizes = [int((folder / name).read_text()) for name in files]",
        )
        | before(LOSS, "loss = loss * torch.tensor(sizes[:4]).float().std()  # here"),
    ),
    "the clock in the model": Bug(
        "clock", after(HIDDEN, "hidden = hidden + time.perf_counter() % 1  # here")
    ),
    "uninitialized memory": Bug(
        "uninitialized",
        before(
            LOSS,
            "torch.full((50,), began % 1).clone()",
            "weights = torch.empty(50)  # here",
            "weights[:10] = 1",
            "loss = loss * weights.nan_to_num().clamp(-1, 1).mean()",
        ),
    ),
    "race of threads on a tensor": Bug(
        "race",
        before(
            LOSS,
            "total = torch.ones(())",
            "def work(number):",
            "    time.sleep(os.urandom(1)[0] / 1e4)",
            "    total.mul_(0.9).add_(number / 10)  # here",
            "with concurrent.futures.ThreadPoolExecutor(8) as pool:",
            "    list(pool.map(work, range(8)))",
            "loss = loss * total",
        ),
    ),
    "entropy in a backward pass": Bug(
        "unseeded",
        {"return gradient * 2": "return gradient * (2 + uuid.uuid4().int % 999 / 1e4)  # here"},
    ),
    "a generator in the optimizer": Bug(
        "unseeded",
        after(
            "        super().step()\n",
            "shake = torch.Generator()",
            "shake.seed()  # here",
            "net.head.bias.data += torch.randn(1, generator=shake)",
        ),
    ),
    "a sampler's own generator": Bug(
        "unseeded",
        WORKERS
        | after(
            "share = range(rank, 72, size)\n",
            "share = random.Random().sample(share, len(share))  # here",
        ),
    ),
    "a table that is made at the start and read later": Bug(
        "clock",
        after(
            "        self.points = torch.randn(72, 4)\n",
            "self.points[48:] += time.time() % 1  # here",
        )
        | WORKERS,
        step=4,
    ),
    "a seed of None, stored by an earlier step, in a compiled model": Bug(
        "unseeded",
        after(
            "net = Model()\n",
            "net.body.compile(backend='eager')",
            "def make(seed=None):",
            "    return np.random.default_rng(seed)  # here",
            "noise, replay = make(), torch.empty(8)",
            "replay[:4], replay[4:] = 1, 1",
        )
        | before(LOSS, "replay[step + 2] = noise.random() + 1", "loss = loss * replay[step]"),
        step=2,
    ),
}

MISTAKES = {
    "loss_scale": {".square().mean()": ".square().mean() / size"},
    "repeated_sample": {"range(rank, 72, size)": "range(rank // 2, 72, size)"},
    "unsummed_gradient": {
        "model.parameters()": "[*model.parameters(), scale]",
        "net = Model()\n": "net = Model()\nscale = nn.Parameter(torch.ones(()))\n",
        "model(points, words)": "model(points, words) * scale",
    },
}


class Checker:
    def __init__(self, run, build, folder):
        self._run, self._command, self.folder = run, build / "bin/distinit", folder

    def __call__(self, *flags, changes=None, source=CLEAN, program=(), status=0, **options):
        """Returns the JSON report."""
        for old, new in (changes or {}).items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.folder / "train.py").write_text(source)
        self.lines = source.splitlines()
        flags = ["--torch", "--json", "--timeout=300", *flags]
        command = [self._command, "check", *flags, "--", *(program or [sys.executable, "train.py"])]
        return json.loads(self._run(command, cwd=self.folder, status=status, **options).out)

    def diff(self, *arguments, status=0):
        """Compares two runs of a check with --keep=kept, and returns the JSON report."""
        command = [self._command, "diff", "--json", *arguments]
        return json.loads(self._run(command, cwd=self.folder / "kept", status=status).out)

    def diff_like(self, report, *arguments):
        again = self.diff(*arguments, status=1)
        assert report["first_difference"] and report["causes"]
        for key in ("first_difference", "causes", "origin"):
            assert again[key] == report[key]

    def marked(self, mark):
        return [at for at, line in enumerate(self.lines, 1) if line.endswith(f"# {mark}")]

    def find(self, name, ranks, *flags):
        bug = BUGS[name]
        report = self(f"--layouts={ranks}", *flags, changes=bug.changes, status=1)
        origin = report["origin"]
        assert report["verdict"] == "does_not_repeat" and origin, report["runs"][1]
        assert origin["file"] == str(self.folder / "train.py")
        found = origin["kind"], origin["step"], origin["rank"], [origin["line"]]
        assert found == (bug.kind, bug.step, bug.rank % ranks, self.marked("here")), origin
        assert ([origin["source"]["line"]] if origin["source"] else []) == self.marked("source")
        return report
