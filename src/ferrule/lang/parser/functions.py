"""Kernels: parsing a whole function, with its parameters."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, overload

from ferrule import collector, forks
from ferrule.errors import ArgumentError, KernelError, Span, did_you_mean
from ferrule.ir import build, nodes, printer, verifier, visit
from ferrule.ir.intrinsic import active_applier
from ferrule.ir.nodes import Body, Function, Jump, Launch, Load, TensorParam, Var
from ferrule.ir.target import Target, cpu_target
from ferrule.lang.core import provenance, targets, values
from ferrule.lang.core.annotations import BufferType, ConstexprType, HandleType, OptionalType
from ferrule.lang.core.context import Builder, Frame, active, current, error
from ferrule.lang.core.values import TypeName, Value
from ferrule.lang.parser import binding
from ferrule.lang.parser.diagnostics import bind_arguments
from ferrule.lang.parser.expressions import Evaluator
from ferrule.lang.parser.handles import Handle
from ferrule.lang.parser.inlining import Interpreter
from ferrule.lang.parser.source import Scope, Source


@contextmanager
def parsing(name: str, span: Span) -> Iterator[Frame]:
    """The context in which the language's functions add statements to a new function."""
    builder = Builder(name, span)
    tokens = active.set(builder), active_applier.set(values.apply)
    try:
        with builder.nested("function") as frame:
            yield frame
    except RecursionError:
        raise KernelError(span, "the code is nested too deeply", "split long expressions") from None
    finally:
        active.reset(tokens[0])
        active_applier.reset(tokens[1])


def checked(function: Function) -> Function:
    """Report the mistakes that only show in the whole function."""
    for stmt, var in verifier.undeclared_uses(
        function.body, verifier.parameter_variables(function)
    ):
        raise KernelError(
            stmt.span,
            f"`{var.name}` has no value here",
            "a size gets its value by being an extent of a parameter; "
            "anything else lasts only until the end of its block",
        )
    _check_host_code(function.body)
    verifier.verify_types(function)
    return function


def _check_host_code(body: Body) -> None:
    for stmt in body:
        for expr in visit.subexpressions(*visit.expressions(stmt)):
            if isinstance(expr, Load) and build.pointer_of(expr.buffer.data).scope != "local":
                raise KernelError(
                    expr.span,
                    f"host code cannot read or write the elements of `{expr.buffer.name}`",
                    "call T.device_entry() before this line, or put it in a T.parallel loop",
                )
            if isinstance(expr, nodes.Call) and expr.op.where == "device":
                raise KernelError(stmt.span, "host code cannot use a value of device code")
        if not isinstance(stmt, Launch):
            for inner in visit.bodies(stmt):
                _check_host_code(inner)


def _annotation(source: Source, evaluator: Evaluator, arg: ast.arg) -> Any:
    if arg.annotation is None:
        raise error(
            f"the parameter `{arg.arg}` needs an annotation",
            "use T.Buffer(shape, dtype), T.handle, or a scalar type such as T.int32",
        )
    found = source.function.__annotations__.get(arg.arg, "")
    found = evaluator.evaluate(arg.annotation) if type(found) is str else found
    found = found.annotation if isinstance(found, OptionalType) else found
    return BufferType(None, None) if found is BufferType else found


def _parameters(source: Source) -> list[ast.arg]:
    arguments = source.node.args
    if arguments.vararg or arguments.kwarg:
        raise KernelError(source.span, "a kernel cannot take *args or **kwargs")
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]


def _leave_kernel(value: Any) -> None:
    if value is not None and not (isinstance(value, int) and value == 0):
        raise error("a kernel cannot return a value", "store it in a buffer")
    current().emit(Jump("return", current().span))


def _parse(
    source: Source,
    scope: Scope,
    constants: Mapping[str, Any],
    arrivals: Mapping[str, Any],
    in_place_of_body: Callable[[Scope], None] | None,
) -> Function:
    args = [arg for arg in _parameters(source) if arg.arg not in constants]
    declared: dict[str, Handle | Var] = {}
    with parsing(source.node.name, source.span) as frame:
        interpreter = Interpreter(source.file, scope, _leave_kernel)
        for name, value in constants.items():
            interpreter.scope.bind(name, value, "parameter")
            current().side_effects.note_origin(value, 0)
        # Scalars come first, since a tensor's shape may name one that follows it.
        for arg in sorted(
            args, key=lambda arg: isinstance(arg.annotation, ast.Call | ast.Subscript)
        ):
            with interpreter.at(arg):
                kind = _annotation(source, interpreter, arg)
                declared[arg.arg] = _declare(arg.arg, kind, arrivals.get(arg.arg), interpreter)
        if in_place_of_body:
            in_place_of_body(interpreter.scope)
        else:
            interpreter.run(source.node.body)
    params = [declared[arg.arg] for arg in args]
    function = Function(source.node.name, _matched(params, source), frame.body, source.span)
    checked(function)
    if not any(isinstance(stmt, Launch) for stmt in visit.statements(function.body)):
        raise KernelError(
            source.span,
            f"`{function.name}` has no device code",
            "call T.device_entry() where the kernel starts",
        )
    return function


def _declare(name: str, kind: Any, arrival: Any, interpreter: Interpreter) -> Handle | Var:
    if isinstance(kind, TypeName):
        var = Var(name, values.storable(kind.type))
        interpreter.scope.bind(name, Value(var), "parameter")
        return var
    if isinstance(kind, BufferType | HandleType):
        handle = Handle(name, arrival, interpreter)
        bound = handle.match(kind, name) if isinstance(kind, BufferType) else handle
        interpreter.scope.bind(name, bound)
        return handle
    if kind is ConstexprType:
        raise error("only a @T.jit function has T.constexpr parameters", "decorate it with @T.jit")
    raise error(
        f"`{name}` cannot be annotated with {getattr(kind, '__name__', repr(kind))}",
        "use T.Buffer(shape, dtype), T.handle, or a scalar type such as T.int32",
    )


def _matched(params: list[Handle | Var], source: Source) -> tuple[TensorParam | Var, ...]:
    found: list[TensorParam | Var] = []
    for param in params:
        if isinstance(param, Var):
            found.append(param)
        elif param.param is None:
            hint = f"add `T.match_buffer({param.name}, shape, dtype)`"
            raise KernelError(source.span, f"the handle `{param.name}` has no buffer", hint)
        else:
            found.append(param.param)
    known = verifier.parameter_variables(Function("", tuple(found), (), source.span))
    for tensor in (param for param in found if isinstance(param, TensorParam)):
        for part in visit.subexpressions(*tensor.buffer.shape):
            if isinstance(part, Var) and part not in known:
                problem = f"nothing gives the size `{part.name}` a value"
                raise KernelError(tensor.span, problem, "make it a whole extent of some parameter")
    return tuple(found)


class PrimFunc:
    """A parsed kernel. Compile it with `ferrule.compile`, or launch it from host code."""

    def __init__(
        self,
        source: Source,
        constants: Mapping[str, Any],
        arrivals: Mapping[str, Any],
        in_place_of_body: Callable[[Scope], None] | None = None,
    ) -> None:
        self.name = source.node.name
        self._span = source.span
        self._recipe = source, source.scope_as_of_now(), constants, arrivals, in_place_of_body
        # Under None if it never asks for its target, and otherwise once for each.
        self._parsed: dict[Target | None, Function] = {}
        self._stamps: dict[int, str | None] = {}  # Of each parse, by its function's id.
        with suppress(targets.TargetNeeded):
            self._parse_for(targets.known_target(), source.scope())
        parameter_names = [x for x in source.signature.parameters if x not in constants]
        self._signature = inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in parameter_names]
        )

    def _parse_for(self, target: Target | None, scope: Scope | None = None) -> Function:
        source, make_scope, constants, arrivals, in_place_of_body = self._recipe
        with targets.compiling_for(target) as use, collector.paused():
            function = _parse(source, scope or make_scope(), constants, arrivals, in_place_of_body)
        self._stamps[id(function)] = provenance.current_stamp()
        if use.depends_on_tactic:
            return function
        return self._parsed.setdefault(target if use.was_asked else None, function)

    def ir_for(self, target: Target) -> Function:
        return self._parsed.get(None) or self._parsed.get(target) or self._parse_for(target)

    def script(self) -> str:
        """The kernel's IR as text. One that asks for its target is shown for this CPU."""
        return printer.script(self.ir_for(cpu_target()))

    def show(self) -> None:
        """Print `script()`."""
        print(self.script())

    def __repr__(self) -> str:
        return f"<kernel {self.name} from {self._span}>"

    def __call__(self, *args: Any, **options: Any) -> None:
        require_launch_context(self.name, self.name)
        arguments = bind_arguments(self.name, self._signature, args, options)
        self._launch(list(arguments.values()))

    def _launch(self, arguments: list[Any]) -> None:
        # If this kernel depends on its target, so does the one that launches it.
        function = self._parsed.get(None) or self.ir_for(targets.target())
        if witness := provenance.witness.get():
            witness.note_reuse(self, self._stamps[id(function)])
        binding.launch(function, arguments)


def require_launch_context(name: str, compilable: str) -> None:
    if active.get() is None:
        raise ArgumentError(
            f"the kernel `{name}` must be compiled before it is called: "
            f"ferrule.compile({compilable})(...)"
        )
    if current().kernel_frame is not None:
        raise error("a kernel cannot launch another", "make the helper a @T.inline function")


class JitFunc:
    """A template of a kernel, which is parsed for each set of constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Source(function)
        self.name = self._source.node.name
        self._specialized: dict[object, PrimFunc] = {}
        functools.update_wrapper(self, function)

    @forks.cached_property
    def _roles(self) -> dict[str, str]:
        """Which parameters are constants or optional. Other annotations may need the constants."""
        roles = {}
        with parsing(self.name, self._source.span):
            evaluator = Evaluator(self._source.file, self._source.scope())
            for arg in _parameters(self._source):
                head = arg.annotation
                while isinstance(head, ast.Call | ast.Subscript):
                    head = head.func if isinstance(head, ast.Call) else head.value
                is_constant = (
                    isinstance(head, ast.Name) and head.id in self._source.signature.parameters
                )
                kind = None if head is None or is_constant else evaluator.evaluate(head)
                is_optional = kind is OptionalType or isinstance(kind, OptionalType)
                roles[arg.arg] = "constant" if kind is ConstexprType else "optional" * is_optional
        return roles

    def specialize(self, **constants: Any) -> PrimFunc:
        """The kernel for these values of its `T.constexpr` parameters.

        None drops a `T.Optional` parameter, and `T.Buffer(shape, dtype)` describes a tensor
        whose annotation leaves those open. Equal arguments give the same kernel.
        """
        arrivals = {}
        for name, value in list(constants.items()):
            role = self._roles.get(name)
            if role is None:
                hint = did_you_mean(name, self._roles)
                raise ArgumentError(f"`{self.name}` has no parameter `{name}`. {hint}".strip())
            if role != "constant" and isinstance(value, BufferType):
                arrivals[name] = constants.pop(name)
            elif role != "constant" and (value is not None or role != "optional"):
                raise ArgumentError(
                    f"`{name}` is a run-time parameter of `{self.name}`; "
                    "annotate it with T.constexpr to fix its value, or T.Optional to drop it"
                )
        for name, parameter in self._source.signature.parameters.items():
            if self._roles[name] == "constant" and name not in constants:
                if parameter.default is parameter.empty:
                    raise ArgumentError(
                        f"`{self.name}` needs a value for the constant `{name}`: "
                        f"{self.name}.specialize({name}=...)"
                    )
                constants[name] = parameter.default
        key = _key((sorted(constants.items()), sorted(arrivals.items())))
        if key not in self._specialized:
            self._specialized[key] = self._instantiate(constants, arrivals)
        return self._specialized[key]

    def _instantiate(self, constants: Mapping[str, Any], arrivals: Mapping[str, Any]) -> PrimFunc:
        return PrimFunc(self._source, constants, arrivals)

    def __repr__(self) -> str:
        return f"<kernel template {self.name} from {self._source.span}>"

    def __call__(self, *args: Any, **options: Any) -> None:
        require_launch_context(self.name, f"{self.name}.specialize(...)")
        constants, passed = {}, []
        for name, value in bind_arguments(self.name, self._source.signature, args, options).items():
            if self._roles[name] == "constant":
                is_value = isinstance(value, Value)
                constants[name] = value.known(f"the constant `{name}`") if is_value else value
            elif value is None and self._roles[name] == "optional":
                constants[name] = None
            else:
                passed.append(value)
                if (arrival := binding.type_of_tensor(name, value)) is not None:
                    constants[name] = arrival
        self.specialize(**constants)._launch(passed)


def _key(value: Any) -> object:
    """Tells apart what Python calls equal but a kernel does not: 1, 1.0 and True; 0.0 and -0.0."""
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_key, value))
    if isinstance(value, dict):
        return dict, _key(list(value.items()))
    if isinstance(value, BufferType):
        return BufferType, _key(value.shape), value.dtype, value.align
    if isinstance(value, values.Size) and value.name is not None:
        return value.name, value.type
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, str):
        return str, str(value)
    if isinstance(value, float):
        return float, value.hex()
    try:
        return type(value), hash(value), value
    except TypeError:
        return object()  # It may be changed in place, so it is never the same twice.


@overload
def prim_func(function: Callable[..., Any], /) -> PrimFunc: ...
@overload
def prim_func(
    *, private: bool = False, check_well_formed: bool = True
) -> Callable[[Callable[..., Any]], PrimFunc]: ...
def prim_func(
    function: Callable[..., Any] | None = None,
    /,
    *,
    private: bool = False,
    check_well_formed: bool = True,
) -> Any:
    """Parse a function as a kernel: now, or for each target if it calls `ferrule.target()`.

    TIRx's options are accepted and change nothing.
    """
    if function is None:
        return prim_func
    return PrimFunc(Source(function), {}, {})


def jit(function: Callable[..., Any]) -> JitFunc:
    """Make a template of a kernel, to be parsed by `specialize` or by a launch in host code."""
    return JitFunc(function)
