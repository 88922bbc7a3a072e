"""The Python that `render` prints is run against the bytecode that it came from."""

import collections
import contextlib
import copy
import dataclasses
import dis
import inspect
import io
import linecache
import random
import subprocess
import sys
import textwrap
import types

import pytest
import tiny_pipelines
import torch
from marks import slow
from torch._dynamo.convert_frame import register_bytecode_hook

from hotblocks.diagnose.bytecode import instructions, render


def shown_code(code, namespace):
    """The code object that running the printed text defines."""
    rendering = render(code, name="shown")
    assert rendering.is_python, rendering.why_not
    assert rendering.why_not is None
    defined = {}
    exec(compile(rendering.text, "<shown>", "exec"), namespace, defined)
    (function,) = defined.values()
    return (function(*code.co_freevars) if code.co_freevars else function).__code__


def without_source(code):
    return code.replace(co_filename="<nowhere>")


def plain(value):
    """A value in a form that `==` compares exactly, types included."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return type(value), [(plain(key), plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [plain(item) for item in value]
    if isinstance(value, types.GeneratorType):
        return [plain(item) for item in value]
    if isinstance(value, BaseException):
        return type(value), plain(value.__cause__), plain(value.__context__)
    if isinstance(value, Box | Pair):
        return type(value), plain(vars(value))
    if isinstance(value, int | float | complex | str | bytes | set | frozenset | slice | torch.dtype | torch.device):
        return repr(value)
    return type(value)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)

    def method(self, x):
        self.count += 1
        print("method")
        return x * self.count


# Real output of Dynamo

Point = collections.namedtuple("Point", "x y")
CALLS = 0


def branch(a, b):
    x = a / (torch.abs(a) + 1)
    if b.sum() < 0:
        b = b * -1
    return x * b


def prints(a, b):
    x = a + 1
    print("half way", x.shape, sep="|")
    return x * b


@torch.compiler.disable
def opaque(x, scale=2):
    print("opaque", x.tolist())
    return x * scale


def mid_expression(a, b):
    return (a.sin() + b) * opaque(a + 1) - opaque(b, scale=3).cos()[2:]


def in_arguments(a, b):
    return torch.add(a * 2, opaque(b), alpha=3), a.mul(opaque(b + 1)), torch.stack([a, opaque(*[b], scale=4)])


def in_both_arms(a, b):
    if b.sum() < 0 and a.sum() > 0:
        x = opaque(a) + 1
    elif (a * b).sum() > 100 or b.max() > 0:
        x = opaque(b) if a.min() > 0 else a
    else:
        x = a
    return x + 1, b.sum() > 0 or a.sum()


def in_no_grad(a, b):
    w = torch.ones(3, requires_grad=False) + a
    with torch.no_grad():
        x = opaque(w) + 1
        if b.sum() < 0:
            x = -x
        inside = torch.is_grad_enabled()
    return x * b, inside, torch.is_grad_enabled()


def in_autocast(a, b):
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        x = a[None] @ b[:, None]
        print(x.dtype)
        return x @ x, a.to(torch.float16)


def before_try(a, b):
    x = opaque(a + 1)
    try:
        if b.shape[0] == 3:
            raise KeyError("three")
        x = x * 2
    except KeyError as error:
        x = x + len(error.args)
    finally:
        x = x - b
    return x


def tries(a, b):
    try:
        return prints(a, b)
    finally:
        print("finally")


def calls_try(a, b):
    return tries(a + 1, b) * 2


def with_closure(a, b):
    total = a + 1

    def add(x: torch.Tensor, times: int = 2, *, plus=1):
        nonlocal total
        total = total + x * times + plus

    add(b)
    print("closure")
    add(a)
    if total.sum() < 0:
        add(total)
    return total, (lambda: total + b)()


def make_counter():
    count = torch.zeros(3)

    def counter(a, b):
        nonlocal count
        count = count + a
        print("counter")
        count = count * b
        return count + 1

    return counter


def starred(a, /, *rest, scale=2, **options):
    x = a * scale + rest[0]
    print(sorted(options))
    return opaque(x, **options), *rest


def calls_starred(a, b):
    return starred(a, b, b + 1, scale=3)


def mutates(a, b, items, table, box):
    global CALLS
    CALLS += 1
    items.append(a + 1)
    table["new"] = b * 2
    del table["old"]
    box.value = items
    print("mutated")
    items[0] = box.method(a)
    box.count += 5
    CALLS *= 2
    return items, box


def returns_objects(a, b):
    pair = Pair(a + 1, {"b": b * 2, "size": a.shape})
    point = Point(a - 1, [pair, {1, 2}])
    print(f"{a.shape[0]:>4} {a.dtype!r}")
    return pair, point, collections.OrderedDict(z=a * b), slice(1, None), a.device, torch.float16


def loops(a, b):
    for n in range(3):
        a = a + n
    x = opaque(a)
    parts = [x * n for n in range(4) if n != 2]
    for n, part in enumerate(parts):
        if n == 2:
            break
        b = b + part
    while n > 0:
        n -= 1
        b = b * 2
    return b, sum(part.sum() for part in parts), {n: -part for n, part in enumerate(parts)}


def breaks_in_comprehension(a, b):
    x = a + 1
    parts = [prints(x, b * n) for n in range(2)]
    return parts[0] + parts[1]


def breaks_in_loop(a, b):
    for _ in range(2):
        a = prints(a, b)
    return a


class Base(torch.nn.Module):
    def forward(self, x):
        return self.linear(x)


class Gated(Base):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 3).requires_grad_(False)

    def forward(self, a, b):
        x = super().forward(a)
        if b.sum() < 0:
            x = self.linear(x).relu()
        return x + b


Frame = collections.namedtuple("Frame", "original rewritten namespace values grad")


def compiled_frames(function, calls, copy_values=copy.deepcopy):
    """Compile `function`, then note what each rewritten frame is called with."""
    originals, frames = {}, []

    def note(frame, event, _):
        if event == "call" and id(frame.f_code) in originals:
            values = copy_values(dict(frame.f_locals))
            frames.append(Frame(*originals[id(frame.f_code)], frame.f_globals, values, torch.is_grad_enabled()))

    torch._dynamo.reset()
    with register_bytecode_hook(lambda old, new: originals.update({id(new): (old, new)})):
        for args in calls():
            torch.compile(function, backend="eager")(*args)
    again, repeated = torch._dynamo.run(function), calls()
    sys.setprofile(note)
    try:
        for args in repeated:
            again(*args)
    finally:
        sys.setprofile(None)
    assert frames
    # A frame whose guards never match again is not among those, but must be shown too.
    assert [render(code).why_not for pair in originals.values() for code in pair] == [None] * 2 * len(originals)
    return frames


def outcome(code, frame, copy_values):
    """All that can be seen of running `code` in the frame's place."""
    global CALLS
    CALLS, values = 1, copy_values(frame.values)
    cells = tuple(types.CellType(*[values[name]] if name in values else []) for name in code.co_freevars)
    names = inspect.getargs(frame.original)
    count = code.co_argcount
    args = [values[name] for name in names.args[:count]] + list(values.get(names.varargs, ()))
    kwargs = {name: values[name] for name in names.args[count:]} | values.get(names.varkw, {})
    with contextlib.redirect_stdout(io.StringIO()) as printed, torch.set_grad_enabled(frame.grad):
        result = types.FunctionType(code, frame.namespace, closure=cells)(*args, **kwargs)
        grad = torch.is_grad_enabled()
    contents = [cell.cell_contents for cell in cells if cell != types.CellType()]
    return plain([result, values, contents, printed.getvalue(), grad, CALLS])


def check_frames(frames, copy_values=copy.deepcopy):
    for frame in frames:
        for code in (frame.rewritten, without_source(frame.original)):
            shown = shown_code(code, frame.namespace)
            assert outcome(shown, frame, copy_values) == outcome(code, frame, copy_values), render(code).text


def both_signs(*more):
    a = torch.tensor([1.0, 2.0, 3.0])
    return [(a, a * sign, *copy.deepcopy(more)) for sign in (1, -1)]


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize(
    "function",
    [
        *(branch, prints, mid_expression, in_arguments, in_both_arms, in_no_grad, in_autocast, before_try, calls_try),
        *(with_closure, calls_starred, returns_objects, loops, breaks_in_loop, breaks_in_comprehension),
    ],
)
def test_rewritten_and_resume_functions_do_what_their_bytecode_does(function):
    frames = compiled_frames(function, both_signs)
    assert any(frame.original.co_name.startswith("torch_dynamo_resume_in") for frame in frames)
    check_frames(frames)


@pytest.mark.parametrize("make", [make_counter, Gated])
def test_free_variables_and_modules(make):
    check_frames(compiled_frames(make(), both_signs))


def test_side_effects_are_replayed():
    def calls():
        global CALLS
        CALLS = 1
        return both_signs([0], {"old": 1}, Box(count=1))[:1]

    check_frames(compiled_frames(mutates, calls))


def test_a_branch_on_a_tensor_reads_as_a_branch():
    first, *resumed = compiled_frames(branch, both_signs)
    text = render(first.rewritten).text
    assert text.startswith("def branch(a, b):\n")
    _, after_graph = text.split("= __compiled_fn_")  # Before it, torch 2.16 asks whether a profiler is on.
    assert (after_graph.count(" if "), after_graph.count("return __resume_at_")) == (1, 2)
    bodies = {render(frame.original).text.split(":\n", 1)[1] for frame in resumed if frame.original != first.original}
    assert bodies == {"    return x * b\n", "    b = b * -1\n    return x * b\n"}


@pytest.mark.parametrize(("pipeline", "component"), [slow("ddpm", "unet"), ("flux", "transformer")])
@pytest.mark.usefixtures("no_grad")
def test_real_models(pipeline, component):
    """With a break in the forward pass, so that most of it is a resume function."""
    pipe = tiny_pipelines.build(pipeline)
    model, calls = getattr(pipe, component), []
    with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        pipe(**tiny_pipelines.call_kwargs(pipeline, num_inference_steps=1))
    if pipeline == "flux":
        del model.transformer_blocks[1:], model.single_transformer_blocks[1:]  # which saves most of the tracing
    first = model.time_proj if pipeline == "ddpm" else model.x_embedder
    first.forward = torch.compiler.disable(first.forward)
    frames = compiled_frames(lambda args, kwargs: model(*args, **kwargs), lambda: calls[:1], dict)
    assert any(frame.original.co_name.startswith("torch_dynamo_resume_in_forward") for frame in frames)
    check_frames(frames, dict)


# Generated functions


class Writer:
    """Writes a random function in which nearly every step leaves a trace, so that a change of order shows."""

    EXPRESSIONS = (
        *("see({e})", "see({e})", "({e} + {e})", "({e} - {e})", "(-{e})", "(not {e})", "({e} < {e})", "bump()"),
        *("({e} and {e})", "({e} or {e})", "({e} if {c} else {e})", "({e} <= {e} < {e})", "({v} := {e})"),
        *("[{e}, {e}][{e} % 2]", "see({e}, *[{e}, {e}], {e}, k={e})", "see(*noisy({e}), k={e}, **dict(j={e}))"),
        *("see(*noisy({e}), {e})", "box.n", "row[{e} % 3]", "sum(row[{e}:])", "(6 // {e})", "((-1) ** ({e} % 3))"),
        *("len(f'{{see({v})!r:>{{see(3)}}}}-{{bump()}}')", "{{'k': {e}, {e}: {e}}}['k']", "len({{{e}, {e}}})"),
        *("sum([see(i) + {v} for i in noisy(2) if i])", "sum(see(i) for i in noisy({v}))", "({e} in (1, 2))"),
        *("(lambda i, j={e}: see(i + j))({e})", "len({{i: see(i) for i in noisy(2)}})"),
    )
    CONDITIONS = ("{e}", "{e}", "({c} and {c})", "({c} or {c})", "(not {c})", "(maybe({e}) is None)")
    SIMPLE = (
        *("{v} = {e}", "{v} = {e}", "{v} += {e}", "{v}, {v} = {e}, {e}", "{v} = {v} = {e}", "see({e})", "G = {e}"),
        *("box.n = {e}", "box.n -= {e}", "row[{e} % 3] += {e}", "row[{e} % 3], {v} = noisy(2)", "G += {e}"),
        *("{v}, *row[:0], {v} = noisy(3)", "assert {c}, {e}", "alias = [{e}]; row += alias; see(len(alias))"),
    )
    LAST = ("return {e}", "return", "raise KeyError({e})", "del c")
    COMPOUND = (
        *("if {c}:{b}", "if {c}:{b}else:{b}", "if {c}:{b}elif {c}:{b}else:{b}", "for {v} in noisy({e}):{loop}"),
        *("for {v} in noisy({e}):{loop}else:{b}", "while fuel() and {c}:{loop}", "with Manager({e}):{b}"),
        *("with Manager({e}) as {v}:{b}", "try:{b}finally:{b}", "try:{b}except ArithmeticError:{b}else:{b}"),
        *("try:{b}except KeyError as error:{b}except:{b}", "try:{b}except (KeyError, AssertionError):{b}finally:{b}"),
    )

    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, templates, depth, in_loop=False):
        writer = self

        class Holes(dict):
            def __missing__(self, hole):
                return writer.hole(hole, depth - 1, in_loop)

        return self.random.choice(templates).format_map(Holes())

    def hole(self, kind, depth, in_loop):
        if kind == "v":
            return self.random.choice("abc")
        if kind in ("b", "loop"):
            return "\n" + self.block(depth, in_loop or kind == "loop")
        if depth <= 0 or self.random.random() < 0.4:
            return self.random.choice("abcG012")
        return self.fill(self.CONDITIONS if kind == "c" else self.EXPRESSIONS, depth)

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            nest = depth > 0 and self.random.random() < 0.5
            lines.append(self.fill(self.COMPOUND, depth, in_loop) if nest else self.fill(self.SIMPLE, 3))
        if self.random.random() < 0.25:
            lines.append(self.fill(self.LAST + ("break", "continue") * 2 * in_loop, 2))
        return textwrap.indent("".join(line.rstrip() + "\n" for line in lines), "    ")

    def function(self):
        return f"def f(a, b, c, box, row):\n    global G\n{self.block(3, False)}    return a, b, c\n"


def trace(code, args):
    seen = []
    namespace = {"G": 1}

    def see(*values, **named):
        seen.append((values, named, type(sys.exc_info()[1])))
        return len(seen) % 3

    def noisy(count):
        for n in range(count % 4):
            see("next")
            yield n

    def bump():
        namespace["G"] += 1
        box.n += 1
        return see("bump")

    @contextlib.contextmanager
    def manager(swallows):
        try:
            yield see("enter")
        except Exception:
            if not swallows:
                raise
        finally:
            see("exit")

    box, row = Box(n=0), [0, 1, 2]
    namespace.update(see=see, noisy=noisy, bump=bump, Manager=manager, maybe=lambda n: n or None)
    namespace.update(fuel=lambda: see("fuel") >= 0 and len(seen) < 40)
    try:
        result = types.FunctionType(code, namespace)(*args, box, row)
    except Exception as error:
        result = error
    return plain(result), seen, box.n, row, namespace["G"]


def defined_by(text):
    return next(code for code in compile(text, "<made>", "exec").co_consts if isinstance(code, types.CodeType))


@pytest.mark.parametrize("seed", range(60))
def test_generated_functions_keep_their_effects_in_order(seed):
    text = Writer(seed).function()
    code = defined_by(text)
    rendering = render(code)
    assert rendering.is_python, rendering.why_not
    shown = defined_by(rendering.text)
    for args in ((0, 0, 0), (1, 2, 3), (2, 0, 1), (0, 1, 2)):
        assert trace(shown, args) == trace(code, args), f"{text}\n{rendering.text}"


# Ordinary functions, and what cannot be shown


@pytest.mark.parametrize(
    "body",
    [
        "x = a.f(b, *c, k=1, **d)[1:, ::2]\nx += -1\nreturn x",
        "if a and b:\n    c.x += 1\nelse:\n    c[0] -= 1\nx = d(a or b, c if d else None)\nreturn x.f(1, 2)",
        "for x in a:\n    if x is None:\n        break\n    b(f'{x!r:>{c}} {d}')\nb()\nc()\nreturn d",
        "try:\n    a()\nexcept KeyError as error:\n    b(error)\nexcept (c, d):\n    pass",
        "a()\ntry:\n    b()\nfinally:\n    c()",
        "with a as x:\n    b(x)",
        "import re\nfrom os import sep\nreturn re.escape(sep)",
    ],
)
def test_common_statements_come_back_as_written(body):
    text = "def f(a, b, c, d):\n" + textwrap.indent(body, "    ") + "\n"
    assert render(defined_by(text)).text == text


def test_constants_and_names_that_python_cannot_spell():
    constants = (
        float("nan"),
        -0.0,
        -1e999,
        1 - 2j,
        frozenset({3}),
        slice(1, 2),
        torch.bfloat16,
        torch.device("cpu"),
        len,
    )
    code = defined_by("def f(x, slice, _t1):\n    return x, slice, _t1, g, 'constants'")
    code = code.replace(
        co_consts=tuple(constants if constant == "constants" else constant for constant in code.co_consts),
        co_varnames=(".0", "slice", "_t1"),
        co_names=("<g>",),
        co_name="<lambda>",
    )
    result = types.FunctionType(shown_code(code, {}), {"<g>": 4})(1, 2, 3)
    assert repr(result) == repr((1, 2, 3, 4, constants))


def test_a_variable_that_only_dead_code_sets_stays_local():
    code = defined_by("def f():\n    return x\n    x = 1")
    with pytest.raises(UnboundLocalError):
        types.FunctionType(shown_code(code, {}), {"x": 2})()


SOURCE = '''\
import os
class Thing:
    @staticmethod
    def public(n=2):
        # a comment
        return os.sep.join("""a
        b""") * n

    def private(self):
        return self.__secret
'''


def test_own_source_is_shown_only_while_it_matches(tmp_path):
    path, namespace = tmp_path / "thing.py", {}
    path.write_text(SOURCE)
    exec(compile(SOURCE, str(path), "exec"), namespace)
    thing = namespace["Thing"]
    assert render(thing.public.__code__, name="renamed").text.startswith("def renamed(n=2):\n    # a comment\n")
    assert types.FunctionType(shown_code(thing.public.__code__, namespace), namespace)(1) == thing.public(1)
    assert "self._Thing__secret" in render(thing.private.__code__).text
    path.write_text(SOURCE.replace("* n", "* n * 3"))
    linecache.checkcache()
    assert "# a comment" not in render(thing.public.__code__).text
    assert types.FunctionType(shown_code(thing.public.__code__, namespace), namespace)(1) == thing.public(1)


def test_own_source_keeps_its_free_variables():
    code = make_counter().__code__
    assert render(code).text.startswith("def make_counter(count):\n    def counter(a, b):\n        nonlocal count\n")
    assert shown_code(code, {}).co_freevars == ("count",)


def with_constant(constant):
    code = defined_by("def f(): return 7")
    return code.replace(co_consts=(None, constant), co_name="f\nimport os\0")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (defined_by("async def f(x): await x"), "GET_AWAITABLE"),
        (defined_by("def f():\n    class Inner: pass"), "LOAD_BUILD_CLASS"),
        (defined_by("def f(x): return locals()"), "locals()"),
        (defined_by("def f():\n    return\n    yield"), "another kind of function"),
        (compile("x = 1", "<made>", "exec"), "class or module"),
        (with_constant(object()), "type object"),
        (with_constant([1]), "type list"),
        (defined_by("def f(): pass").replace(co_code=bytes([dis.opmap["POP_TOP"], 0] * 2)), "not understood"),
    ],
)
def test_the_rest_is_a_marked_disassembly(code, reason):
    rendering = render(code)
    assert not rendering.is_python
    assert reason in rendering.why_not
    assert rendering.text.startswith("# DISASSEMBLY of ")
    assert "RETURN_" in rendering.text or "POP_TOP" in rendering.text
    assert compile(rendering.text, "<shown>", "exec").co_names == ()


def test_an_unknown_python_gets_a_disassembly(monkeypatch):
    monkeypatch.setattr(instructions, "PYTHON", (3, 99))
    assert "Python version" in render(without_source(branch.__code__)).why_not


def test_torch_is_not_imported():
    program = "import sys, hotblocks.diagnose.bytecode; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
