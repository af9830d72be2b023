"""`check --output` on files of tensors, which this process writes and the runs only copy."""

import argparse
import collections
import copy
import enum
import json
import os
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

sys.path.insert(0, str(Path(__file__).parents[3] / "src/python/tracer"))
from distinit_tracer.files import comparison

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

WRITERS = {
    ".pt": torch.save,
    ".pth": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    ".safetensors": safetensors.torch.save_file,
    ".npz": lambda tensors, path: np.savez_compressed(path, **tensors),
}


class Subclass(torch.Tensor):
    pass


class History(list):
    pass


Colour = enum.Enum("Colour", "red green blue")
Pair = collections.namedtuple("Pair", "first second")


def state(change=0.0):
    weight = torch.arange(12.0).view(3, 4)
    weight[1, 1] += change
    return {"count": torch.tensor([3]), "bias": torch.ones(4).half(), "weight": weight}


@pytest.fixture
def compare(tmp_path):
    """Saves two values, and compares the files in this process."""

    def answer(one, other, suffix=".pt", tolerance=None, write=None):
        paths = [str(tmp_path / f"{name}{suffix}") for name in "ab"]
        for value, path in zip((one, other), paths, strict=True):
            (write or WRITERS[suffix])(value, path)
        return comparison.compare(*paths, tolerance)

    return answer


@pytest.fixture
def check(run, build, tmp_path):
    """The same through `distinit check`, whose status must be `status`. Returns its report."""

    def report(one, other, *flags, status, suffix=".pt", write=None, before=()):
        for number, value in enumerate((one, other)):
            (write or WRITERS[suffix])(value, tmp_path / f"{number}{suffix}")
        (tmp_path / "next").write_text("0")
        script = f"cp $(cat next){suffix} out{suffix.upper()}; echo 1 >next"
        flags = ["--layouts=1", "--launcher=env N={ranks}", f"--output=out{suffix.upper()}", *flags]
        command = [*before, build / "bin/distinit", "check", "--json", *flags]
        return json.loads(
            run([*command, "--", "sh", "-c", script], cwd=tmp_path, status=status).out
        )

    return report


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_command_names_the_tensor_and_passes_equal_values_and_rounding(check, suffix):
    def report(other, *flags, status):
        return check(state(), other, *flags, status=status, suffix=suffix)

    assert report(dict(reversed(state().items())), status=0)["verdict"] == "identical"
    assert "first in 'weight': its float32[3, 4] values" in report(state(1e-4), status=1)["summary"]
    assert report(state(1e-4), "--tolerance=1e-4", status=0)["verdict"] == "within_tolerance"
    assert report(state(0.1), "--tolerance=1e-4", status=1)["verdict"] == "does_not_repeat"


class RandomObject:
    """Builds a nested object from a seed. The value with the index `changed` is another one."""

    def __init__(self, seed, changed=None, varies=False):
        self.draw, self.changed, self.values = random.Random(seed), changed, 0
        # With `varies`, what is no value differs: the order of named tensors, sharing and strides.
        self.varies = varies
        self.built = []
        # Whether the value may end up in an object's state, where every order counts.
        self.objects = seed % 4 > 1

    def number(self):
        self.values += 1
        return self.draw.randrange(1, 50) + (self.values - 1 == self.changed)

    def tensor(self, dtype=torch.float32):
        shape = [self.draw.randint(1, 3) for _ in range(self.draw.randrange(4))]
        values = [self.number() for _ in range(int(np.prod(shape)))]
        return torch.tensor(values).view(shape).to(dtype)

    def laid_out(self, tensor):
        backwards = list(reversed(range(tensor.dim())))
        return tensor.permute(backwards).contiguous().permute(backwards) if self.varies else tensor

    def leaf(self):
        def plain():
            types = "float16 bfloat16 float32 float64 complex64 complex128 int8 int64 uint16"
            return self.laid_out(self.tensor(getattr(torch, self.draw.choice(types.split()))))

        def with_attribute():
            tensor = plain()
            tensor.note = self.number()
            return tensor

        def view():
            storage = torch.tensor([self.number() for _ in range(12)]).view(3, 4)
            return storage[self.draw.randrange(2) :, :: self.draw.randint(1, 2)]

        def named_tensors():
            entries = [(name, plain()) for name in "abc"]
            return dict(entries[::-1] if self.varies and not self.objects else entries)

        def quantized():
            codes = self.tensor(torch.int8)
            return torch._make_per_tensor_quantized_tensor(codes, self.number() / 8, self.number())

        return self.draw.choice(
            [
                self.number,
                lambda: self.number() / 7,
                lambda: str(self.number()),
                lambda: bytes([self.number()]),
                lambda: complex(1, self.number()),
                lambda: Colour(self.number() % 3 + 1),
                lambda: (torch.half, torch.float)[self.number() % 2],
                lambda: {Path(str(self.number())), Path("other"), "text"},
                lambda: {self.number(): 0, (self.number(), "key"): 0, Path(str(self.number())): 0},
                lambda: np.float32(self.number()),
                lambda: self.laid_out(self.tensor()).numpy(),
                lambda: np.array([str(self.number())]),
                plain,
                with_attribute,
                view,
                quantized,
                named_tensors,
                lambda: plain().as_subclass(Subclass),
                lambda: torch.nn.Buffer(plain()),
                lambda: torch.nn.Parameter(self.tensor(), self.number() % 2 == 0),
                lambda: self.tensor().to_sparse(),
                lambda: torch.tensor([self.number()]).expand(3),
                lambda: self.tensor().untyped_storage(),
            ]
        )()

    def value(self, depth=3):
        if depth == 0 or self.draw.random() < 0.2:
            return self.leaf()
        if self.built and self.draw.random() < 0.2:
            # A second reference, to one of two lists that differ.
            choices = self.draw.choice(self.built)
            chosen = choices[self.number() % 2]
            return list(chosen) if self.varies else chosen
        parts = [self.value(depth - 1) for _ in range(self.draw.randint(2, 3))]
        entries = [(f"entry{at}", part) for at, part in enumerate(parts)]

        def module():
            module = torch.nn.Module()
            for name, part in entries:
                setattr(module, name, part)
            return module

        def cycle():
            parts.append(parts)
            return parts

        def lists():
            self.built.append(choices := [[part, at] for at, part in enumerate(parts)])
            return choices

        return self.draw.choice(
            [
                lambda: tuple(parts),
                lambda: History(parts),
                lambda: Pair(parts[0], parts[1:]),
                lambda: collections.deque(parts),
                lambda: dict(entries),
                lambda: collections.OrderedDict(entries),
                cycle,
                lists,
            ]
            + [lambda: argparse.Namespace(**dict(entries)), module] * self.objects
        )()


def random_objects(seed):
    """An object, an equal one, and one in which a single value is changed."""
    builder = RandomObject(seed)
    original = builder.value()
    changed = RandomObject(seed, changed=builder.draw.randrange(builder.values))
    return original, RandomObject(seed, varies=seed % 2).value(), changed.value()


def writer_for(seed):
    options = {"pickle_protocol": 2 + seed % 4, "_use_new_zipfile_serialization": seed % 25 > 0}
    return lambda value, path: torch.save(value, path, **options)


def check_random_objects(compare, seeds):
    for seed in seeds:
        original, equal, changed = random_objects(seed)
        assert compare(original, equal, write=writer_for(seed)).keys() == {"tensors"}, seed
        assert compare(original, changed, write=writer_for(seed)).get("differing"), seed


def test_one_changed_value_in_a_random_object_is_found_and_an_equal_object_passes(compare):
    check_random_objects(compare, range(120))


@pytest.mark.slow
def test_the_same_for_many_more_random_objects(compare):
    check_random_objects(compare, range(120, 3000))


@pytest.mark.parametrize("seed", range(8))
def test_the_command_gives_those_verdicts(check, seed):
    original, equal, changed = random_objects(seed)
    check(original, equal, status=0, write=writer_for(seed))
    check(original, changed, status=1, write=writer_for(seed))


def test_no_code_from_a_pickle_runs(compare, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def checkpoint(rate):
        return {"payload": Payload(), "options": argparse.Namespace(rate=rate), **state()}

    for suffix in (".pt", ".pth"):
        assert compare(checkpoint(1), checkpoint(1), suffix) == {"tensors": 3}
        assert compare(checkpoint(1), checkpoint(2), suffix)["name"] == "options/rate"
    one, other = ({"array": np.array([Payload(), rate], dtype=object)} for rate in (1, 2))
    assert compare(one, one, ".npz") == {"tensors": 0}
    assert compare(one, other, ".npz")["differing"] == 1
    assert not (tmp_path / "made").exists()


def test_values_that_look_alike_are_told_apart(compare):
    square, number = torch.arange(4.0).view(2, 2), torch.tensor([1j])
    for one, other in [
        ({1: "a", "1": "b"}, {1: "c", "1": "b"}),
        ({"a/b": 1, "a": {"b": 2}}, {"a/b": 3, "a": {"b": 2}}),
        ([1], (1,)),
        (1, True),
        (0.0, -0.0),
        (square, square.t()),
        (number, number.conj()),
        (square, torch.nn.Parameter(square)),
        (torch.nn.ReLU(), torch.nn.SiLU()),
        ({torch.ones(1): 0}, {torch.zeros(1): 0}),
    ]:
        assert compare(one, one).keys() == {"tensors"}
        assert compare(one, other).get("differing"), (one, other)


def test_keys_that_are_objects_may_come_in_any_order(compare):
    keys = [np.int64(1), np.int64(2), Colour.red, Colour.blue, Path("a"), Path("b")]
    entries = {key: torch.tensor(at) for at, key in enumerate(keys)}
    assert compare(entries, dict(reversed(entries.items()))).keys() == {"tensors"}


def test_order_counts_except_among_named_tensors(compare):
    def both_orders(make, **entries):
        return compare(make(entries), make(dict(reversed(entries.items()))))

    def sequential(layers):
        return torch.nn.Sequential(collections.OrderedDict(layers))

    layers = {"linear": torch.nn.Linear(2, 2), "relu": torch.nn.ReLU()}
    assert both_orders(sequential, **layers)["name"] == "_modules/(the position of linear)"
    assert compare(sequential(layers), copy.deepcopy(sequential(layers))) == {"tensors": 2}
    arrays = {"a": torch.nn.Parameter(torch.ones(2)), "b": np.ones(2), "c": torch.ones(2)}
    for mapping in (dict, collections.OrderedDict):
        assert both_orders(mapping, a=None, b=None).get("differing")
        assert both_orders(mapping, **arrays) == {"tensors": 3}
    # The same dictionary is met first by itself, and then in an object's state.
    assert both_orders(lambda own: [own, argparse.Namespace(own=own)], **arrays).get("differing")


def test_the_order_of_safetensors_metadata_does_not_count(compare):
    def write(names, path):
        safetensors.torch.save_file(state(), path, dict.fromkeys(names, "text"))

    assert compare("abcdefgh", "hgfedcba", ".safetensors", write=write) == {"tensors": 3}


def test_a_view_is_compared_with_the_storage_around_it(compare):
    one, other = torch.zeros(6), torch.zeros(6)
    other[5] = 1
    assert compare({"w": one[:3]}, {"w": other[:3]})["name"] == "w/(the storage around this view)/0"
    # Tensors that fill one storage between them are equal to separate ones.
    assert compare([other[:3], other[3:]], [other[:3].clone(), other[3:].clone()]) == {"tensors": 2}


def test_a_large_tensor_is_compared_across_strides(compare):
    one = torch.linspace(0, 1, 700 * 500).view(700, 500)
    other = one.t().contiguous().t()
    assert compare(one, other) == {"tensors": 1}
    other[-1, -2] = 0
    assert compare(one, other)["gap"] == pytest.approx(
        ((one - other).norm() / one.norm()).item(), rel=1e-3
    )


@pytest.mark.parametrize("suffix", WRITERS)
def test_bytes_before_or_after_the_content_are_never_skipped(check, suffix, tmp_path):
    def write_twice(values, path):
        content = b""
        for value in values:
            WRITERS[suffix](value, tmp_path / f"part{suffix}")
            content += (tmp_path / f"part{suffix}").read_bytes()
        path.write_bytes(content)

    for other in ([state(1), state()], [state(), state(1)]):
        check([state(), state()], other, status=1, suffix=suffix, write=write_twice)


def test_a_member_that_the_pickle_does_not_name_is_compared(check):
    def write(note, path):
        torch.save(state(), path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{path.stem}/note", note)

    check("one", "one", status=0, write=write)
    assert "'(note)'" in check("one", "two", status=1, write=write)["summary"]


def test_what_is_no_rounding_is_never_tolerated(compare):
    for change in (
        {"count": torch.tensor([4])},
        {"bias": torch.ones(4)},
        {"extra": 1},
        {"weight": torch.full((3, 4), torch.nan)},
        {"weight": torch.full((3, 4), torch.inf)},
    ):
        assert not compare(state(), state() | change, tolerance=0.5)["is_tolerated"]


@pytest.mark.parametrize("scalar", [float, np.float64, torch.tensor, lambda x: torch.tensor([x])])
def test_large_weights_do_not_hide_a_changed_scalar(check, scalar):
    def saved(loss, change):
        return {"loss": scalar(loss), "weight": torch.tensor([1e6 + change, -torch.inf, torch.nan])}

    check(saved(0.5, 0), saved(0.500001, 1), "--tolerance=1e-4", status=0)
    check(saved(0.5, 0), saved(0.9, 1), "--tolerance=1e-4", status=1)


def test_nothing_large_hides_a_changed_tensor_and_the_report_names_it(compare):
    def answer(one, other, scale=1):
        weight = torch.linspace(-scale, scale, 100_000)
        saved = {"weight": weight, "small": torch.tensor(one)}
        rounded = {"weight": weight * (1 + 2e-7), "small": torch.tensor(other)}
        return compare(saved, rounded, tolerance=1e-4)

    for result in (
        answer([0.004, -0.002], [-0.003, 0.001]),
        answer([0.004, -0.002], [-0.003, 0.001], scale=1e6),
        answer([-3.4e38, 1.0], [-3.4e38, -1.0]),
        answer([-1e4, 0.5], [-1e4, 0.6]),
    ):
        assert (result["is_tolerated"], result["name"]) == (False, "small")
    # A bias near zero may hold nothing but rounding.
    assert answer([1e-6, -2e-6], [-3e-6, 1e-6])["is_tolerated"]
    assert answer([-3.4e38, 1.0], [-3.4e38, 1.000001])["is_tolerated"]


def test_the_name_of_a_file_need_not_be_utf_8(run, build, tmp_path):
    torch.save(state(), tmp_path / "first")
    torch.save(state(1), tmp_path / "second")
    script = r"""mkdir out; mv first "$(printf 'out/mod\351le.pt')"; cp second first"""
    flags = ["--layouts=1", "--launcher=env N={ranks}", "--output=out", "--html=h", "--junit=j"]
    command = [build / "bin/distinit", "check", "--json", *flags, "--", "sh", "-c", script]
    assert "first in 'weight'" in json.loads(run(command, cwd=tmp_path, status=1).out)["summary"]


def test_a_tolerance_that_cannot_be_applied_gives_no_verdict(check):
    options = {"write": lambda text, path: path.write_text(text)}
    check("one", "two", status=1, **options)
    report = check("one", "two", "--tolerance=1e-4", status=2, **options)
    assert "could not be compared: it is damaged" in report["summary"]


@pytest.mark.slow
def test_a_file_may_be_larger_than_memory_or_else_that_cause_is_named(check):
    def write(last, path):
        # It compresses to almost nothing.
        array = np.zeros((2, 20 << 20), np.int32, order="F" if last is None else "C")
        array[-1, -1] = last or 0
        np.savez_compressed(path, array=array)

    limited = ["env", "GLIBC_TUNABLES=", "prlimit", f"--as={150 << 20}"]
    options = {"suffix": ".npz", "write": write, "before": limited}
    assert "first in 'array'" in check(0, 1, status=1, **options)["summary"]
    # Only a tensor that the two files hold in different orders is read whole.
    assert "not enough memory" in check(0, None, status=2, **options)["summary"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_gets_an_answer_and_is_never_taken_for_the_whole_one(tmp_path, suffix):
    whole, damaged, draw = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", random.Random(0)
    WRITERS[suffix](state(), whole)
    data = whole.read_bytes()
    for _ in range(100):
        at = draw.randrange(len(data))
        damaged.write_bytes(data[:at])
        assert "failure" in comparison.compare(str(whole), str(damaged), None)
        damaged.write_bytes(data[:at] + draw.randbytes(1) + data[at + 1 :])
        assert comparison.compare(str(whole), str(damaged), None).keys() & {"failure", "tensors"}
