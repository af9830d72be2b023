"""scripts/check-layers.py, on made-up trees."""

import itertools
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/check-layers.py"
LIBRARY = ["support", "options", "facts", "plan", "transport", "collective", "reduce", "cuda"]
LIBRARY += ["random", "audit", "runtime"]
PROGRAMS = ["cli", "trainer", "bench", "python"]
COMMUNICATES = "MPI_Barrier(comm);\nmemfd_create(name, 0);\n"

ONLY_MENTIONS = r"""
// MPI_Barrier(comm) and MAP_SHARED
/* shm_open(name)
#include "runtime/a.hpp"
*/
auto text = "a \" and MPI_Init()", raw = R"x(a )" and
MPI_Init())x";
MPI_Comm comm(MPI_COMM_WORLD);
std::function<MPI_Comm()> make = not_MPI_Init(my_shm_open, MAP_PRIVATE);
#include <cuda/std/span>
#include <mpi.h>
"""


class Layers(unittest.TestCase):
    def check(self, files):
        """The report's lines for these files, in a tree where each layer has a header a.hpp."""
        headers = {f"src/{layer}/a.hpp": "" for layer in LIBRARY + PROGRAMS}
        with tempfile.TemporaryDirectory() as root:
            for name, text in (headers | files).items():
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                Path(root, name).write_text(text)
            done = subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)
        self.assertEqual((done.returncode, done.stderr), (1 if done.stdout else 0, ""))
        return done.stdout.splitlines()

    def places(self, files):
        return [line.partition(": ")[0] for line in self.check(files)]

    def test_a_clean_tree_passes(self):
        files = {
            "include/distinit/a.hpp": "#include <distinit/b.hpp>\n",
            "include/distinit/b.hpp": "",
            "src/support/b.cpp": '#include "a.hpp"\n#include <distinit/a.hpp>\n' + ONLY_MENTIONS,
            "src/cli/plan/a.hpp": '#include "plan/a.hpp"\n#include "cli/a.hpp"\n',
            "src/transport/b.cpp": COMMUNICATES,
            "src/bench/b.cpp": COMMUNICATES,
            "src/trainer/plain_sum.cpp": COMMUNICATES,
        }
        self.assertEqual(self.check(files), [])

    def test_each_layer_includes_only_itself_and_earlier_ones(self):
        files, expected = {}, []
        for own, other in itertools.product(LIBRARY + PROGRAMS, repeat=2):
            files[f"src/{own}/{other}.cpp"] = f'\n#include "{other}/a.hpp"\n'
            earlier = LIBRARY[: LIBRARY.index(own)] if own in LIBRARY else LIBRARY
            if other not in [own, *earlier]:
                expected.append(f"src/{own}/{other}.cpp:2")
        self.assertCountEqual(self.places(files), expected)

    def test_any_spelling_of_an_include_counts(self):
        text = '#include "../cuda/a.hpp"\n  #  include <cuda/a.hpp>  // Why not.\n'
        self.assertEqual(
            self.check({"src/plan/b.cu": text}),
            [
                f"src/plan/b.cu:{n}: plan may not include {name}, as cuda is not an earlier layer"
                for n, name in [(1, '"../cuda/a.hpp"'), (2, "<cuda/a.hpp>")]
            ],
        )

    def test_a_public_header_includes_nothing_from_src(self):
        [line] = self.check({"include/distinit/a.hpp": '#include "support/a.hpp"\n'})
        self.assertRegex(line, "^include/distinit/a.hpp:1: a public header may not include")

    def test_only_the_transport_calls_mpi(self):
        text = "/* One\ntwo */ f('\"', 1'000, \"//\", MPI_Wtime (), 'x');\n"
        self.assertEqual(
            self.check({"src/trainer/train.cpp": text}),
            ["src/trainer/train.cpp:2: only src/transport may call MPI, and this calls MPI_Wtime"],
        )

    def test_only_the_transport_maps_shared_memory(self):
        text = "memfd_create(a, 0);\n::shm_open(a);\nmmap(PROT_READ, MAP_SHARED | b);\n"
        self.assertEqual(
            self.places({"src/reduce/b.cpp": text}), [f"src/reduce/b.cpp:{n}" for n in (1, 2, 3)]
        )

    def test_a_file_outside_the_layers_is_reported(self):
        files = {"src/loose.cpp": "", "src/new/b.cpp": ""}
        self.assertEqual(self.places(files), ["src/loose.cpp:1", "src/new/b.cpp:1"])


if __name__ == "__main__":
    unittest.main()
