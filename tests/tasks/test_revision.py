"""The revision of a user's function follows what it can reach, and nothing else."""

import itertools
import os
import subprocess
import sys
import types

import pytest

from rasterbatch_workers.tasks.first_revision import first_revision
from rasterbatch_workers.tasks.revision import revision_of

IMPORTS = "import collections, contextlib, dataclasses, enum, functools, random, re, threading\n"
IMPORTS += "import numpy as np\n"
EDITS = [
    "k = @\ndef f(w): return k",
    "K = np.arange(5000); K[2500] = @\ndef f(w): return np.add(K, 1)",
    "K = {'a', 'b', 'c', ('d', @)}\ndef f(w): return w in K or w in {'x', 'y', 'z'}",
    "K = re.compile('@')\ndef f(w): return K",
    "def k(): return @\nT = {'k': k}\ndef f(w): return T['k']()",
    "§functools.cache\ndef k(): return @\ndef f(w): return k()",
    "§contextlib.contextmanager\ndef k(): yield @\ndef f(w): return k()",
    "§np.vectorize\ndef k(x): return x + @\ndef f(w): return k(w)",
    (
        "§functools.singledispatch\ndef k(x): pass\n§k.register(int)\ndef _(x): return @\n"
        "f = lambda w: k(w)"
    ),
    "class A:\n  def k(s): return @\nclass B(A): pass\ndef f(w): return B().k()",
    "class A:\n  §classmethod\n  def k(s): return @\ndef f(w): return A.k()",
    "class A:\n  §functools.cached_property\n  def k(s): return @\na = A()\ndef f(w): return a.k",
    (
        "§dataclasses.dataclass(slots=True)\nclass A:\n  k: int\n"
        "  def __call__(s, w): return s.k\nf = A(@)"
    ),
    "class A(enum.Enum):\n  K = @\ndef f(w): return A.K.value",
    "a = collections.namedtuple('A', 'k')(@)\ndef f(w): return a.k",
    (
        "class A:\n  k = 0\n  def set(s, k): s.k = k\n  def f(s, w): return s.k\n"
        "a = A(); a.set(@); f = a.f"
    ),
    "def make(k): return lambda w: k[0]\nf = make([@])",
    "class A(enum.Flag):\n  K = @; L = 4\ndef f(w): return A.K | A.L",
    "k = @\ndef f(w, k=k): return k",
    "def g(w, k): return k\nf = functools.partial(g, k=np.array([@]))",
    (
        "def times(k):\n  return lambda g: functools.wraps(g)(lambda w: g(w) * k)\n§times(@)\n"
        "def f(w): return w"
    ),
    "g, f = lambda w: 0, lambda w: @",
    "def f(w): return f.k\nf.k = @",
    "k = @\ndef f(w): return globals()['k']",
    "R = random.Random(@)\ndef f(w): return R.random()",
    "R = np.random.default_rng(@)\ndef f(w): return R.random()",
    "T = {'lock': threading.Lock(), 'k': @}\ndef f(w): return T['k']",
    "calls = []\ndef f(w): calls.append(w); return @",
    "C = {'k': @}\ndef f(w):\n  if w not in C: C[w] = w\n  return C['k']",
    "M = None\ndef f(w):\n  global M\n  M = M or [@]\n  return M",
    "def f(w, c={}): c[w] = @; return c[w]",
    (
        "class A:\n  def __init__(s, k):\n    s.k = k; s.n = 0\n"
        "  def __call__(s, w): s.n += 1; return s.k\nf = A(@)"
    ),
]
_numbers = itertools.count()


def source(edit, value):
    return IMPORTS + edit.replace("@", str(value)).replace("§", "@") + "\n"


def load(folder, text):
    module = types.ModuleType("fields")
    path = folder / f"{next(_numbers)}.py"
    path.write_text(text)
    exec(compile(text, str(path), "exec"), vars(module))
    return module.f


@pytest.mark.parametrize("edit", EDITS)
def test_only_an_edit_that_a_function_can_reach_changes_its_revision(tmp_path, edit):
    function = load(tmp_path, source(edit, 1))
    before = revision_of(function)
    function(3)
    unreachable = "" if "globals" in edit else "def unused(): pass\n"

    assert revision_of(function) == before
    assert revision_of(load(tmp_path, f"# A note.\n\n{unreachable}{source(edit, 1)}")) == before
    assert revision_of(load(tmp_path, source(edit, 2))) != before


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_noticed_without_a_source_file(edit):
    def revision(text):
        scope = {"__name__": "notebook"}
        exec(text, scope)
        return revision_of(scope["f"])

    assert revision(source(edit, 1)) == revision("\n" + source(edit, 1))
    assert revision(source(edit, 1)) != revision(source(edit, 2))


def test_a_setting_that_the_function_may_also_write_counts_by_value(tmp_path):
    text = "K = None\ndef use(k):\n  global K\n  K = k\ndef f(w): return K or use(0)\nuse(@)"

    assert len({revision_of(load(tmp_path, source(text, k))) for k in (1, 2)}) == 2


def test_a_file_that_was_edited_after_its_import_does_not_pass_for_the_new_code(tmp_path):
    old = load(tmp_path, "def f(w): return 1")
    next(tmp_path.iterdir()).write_text("def f(w): return 22")

    assert revision_of(old) != revision_of(load(tmp_path, "def f(w): return 22"))


def test_a_revision_is_the_same_under_every_hash_seed(tmp_path):
    for number, edit in enumerate(EDITS):
        (tmp_path / f"m{number}.py").write_text(source(edit, 1))
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r})\n"
        "from rasterbatch_workers.tasks.revision import revision_of\n"
        f"for n in range({len(EDITS)}): print(revision_of(__import__(f'm{{n}}').f))"
    )

    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )

    assert first.split() == second.split()


def test_the_first_revision_is_the_text_that_old_folders_hashed(tmp_path):
    function = load(tmp_path, "K = 2\ndef f(w, a=1): return K")

    assert first_revision(function) == "def f(w, a=1):\n    return K['1', '2'][]"
