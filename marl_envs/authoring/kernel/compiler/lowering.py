"""Numba's lowering to LLVM code, with NumPy's checks and results where Numba's differ."""

from __future__ import annotations

import math
import operator
from contextlib import ExitStack
from itertools import product
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import callconv, cgutils, cpu, ir, lowering
from numba.np.arrayobj import load_item, store_item

from marl_envs.authoring.kernel.compiler import elements, numpy_checks, slices
from marl_envs.authoring.kernel.compiler.emit import pass_on_error
from marl_envs.authoring.kernel.compiler.library import Library, Need


class _CallConv(callconv.CPUCallConv):
    """Gives the errors that Numba raises itself, such as an IndexError, the author's line."""

    def return_user_exc(
        self, builder: Any, exc: Any, exc_args: Any = None, loc: Any = None, func_name: Any = None
    ) -> None:
        place = loc or getattr(builder, "source_place", None)
        super().return_user_exc(builder, exc, exc_args, place, func_name or "kernel")


class _Context(cpu.CPUContext):
    call_conv = property(_CallConv)


class Lower(lowering.Lower):
    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self._instead: dict[str, Any] = {}  # variables' values, within one expression
        self.function.attributes.add("alwaysinline")
        self.context.__class__ = _Context  # It is a copy, made for this function.

    def lower_inst(self, inst: Any) -> None:
        self.builder.source_place = inst.loc
        symbols, libraries = self.module.globals, self.library._linking_libraries
        known = len(symbols), len(libraries)
        try:
            super().lower_inst(inst)
        except Exception as error:  # Those from deep inside Numba have no place of their own.
            vars(error).setdefault("source_place", inst.loc)
            raise
        if known != (len(symbols), len(libraries)):
            others = [x for x in libraries[known[1] :] if not isinstance(x, Library)]
            self.library.needs.append(Need(inst.loc, list(symbols)[known[0] :], others))

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op == "call":
            self._prepare_call(expr)
        if power := self._power(expr):
            numpy_checks.refuse_negative_power(self.context, self.builder, *map(self._typed, power))
        results, operands = self._in_place(expr)
        with ExitStack() as stack:
            for result, operand in product(results, operands):
                if operand.name not in (x.name for x in results):
                    both = self._typed(result), self._typed(operand)
                    apart = slices.apart_from(self.context, self.builder, *both)
                    self._instead = {**self._instead, operand.name: stack.enter_context(apart)}
            value = super().lower_expr(resty, expr)
        self._instead = {}
        is_search = expr.op == "binop" and expr.fn is operator.contains
        return self._if_exact(value, expr) if is_search else value

    def _if_exact(self, found: Any, search: Any) -> Any:
        """Numba would find 1.5 in `{1, 2}`."""
        among, sought = self.typeof(search.lhs.name), self.typeof(search.rhs.name)
        if not (isinstance(among, types.Set) and numpy_checks.cuts_floats(among, sought)):
            return found
        is_cut = numpy_checks.is_cut(self.context, self.builder, among, self._typed(search.rhs))
        return self.builder.and_(found, self.builder.not_(is_cut))

    def loadvar(self, name: str) -> Any:
        return self._instead[name] if name in self._instead else super().loadvar(name)

    def _prepare_call(self, call: Any) -> None:
        if variables := numpy_checks.taken_along_an_axis(call, callee := self._callee(call)):
            (kind, array), *rest = map(self._typed, variables)
            kind = kind.this if isinstance(kind, types.BoundFunction) else kind
            self._call(numpy_checks.require_in_range, (kind, array), *rest)
        if len(call.args) == 1 and not call.kws:
            self._check_rounding(callee, call)
        for line in self._arrays(call.args[:1]) if callee is np.linalg.norm else ():
            # BLAS reads a reversed view from its start upwards, and so beyond the row.
            if (kind := self.typeof(line.name)).ndim == 1 and kind.layout == "A":
                own = slices.forwards(self.context, self.builder, *self._typed(line))
                self._instead = {line.name: own}

    def _check_rounding(self, callee: Any, call: Any) -> None:
        context, builder, function = self.context, self.builder, self.typeof(call.func.name)
        if any(callee is x for x in (round, math.floor, math.ceil, math.trunc)):
            numpy_checks.require_integer(context, builder, self._typed(call.args[0]))
        elif isinstance(function, types.BoundFunction) and callee == (types.Array, "fill"):
            value = self._typed(call.args[0])
            numpy_checks.refuse_infinite_integer(context, builder, function.this, value)

    def _power(self, expr: Any) -> list[Any]:
        """The base and the exponent, if `expr` is a power."""
        if expr.op in ("binop", "inplace_binop") and expr.fn in (operator.pow, operator.ipow):
            return [expr.lhs, expr.rhs]
        is_call = expr.op == "call" and self._callee(expr) is pow
        return list(expr.args) if is_call and len(expr.args) == 2 else []

    def _callee(self, call: Any) -> Any:
        return getattr(self.typeof(call.func.name), "typing_key", None)

    def _in_place(self, expr: Any) -> tuple[list[Any], list[Any]]:
        """The arrays that `a += b` or `np.add(a, b, out)` writes to, and those that it reads."""
        results, operands = [], []
        if expr.op == "inplace_binop":
            results, operands = [expr.lhs], [expr.rhs]
        elif expr.op == "call":
            function = self._callee(expr)
            if isinstance(function, np.ufunc) and function.signature is None:
                given = [*expr.args, *(value for _, value in expr.kws)]
                results, operands = given[function.nin :], given[: function.nin]
        return self._arrays(results), self._arrays(operands)

    def _arrays(self, variables: list[Any]) -> list[Any]:
        return [x for x in variables if isinstance(self.typeof(x.name), types.Array)]

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        context, builder, array = self.context, self.builder, self.typeof(value.name)
        if elements.is_element(array, self.typeof(index.name)):
            place = elements.address(context, builder, self._typed(value), self._typed(index))
            number = load_item(context, builder, array, place)
            return context.cast(builder, number, array.dtype, resty)
        if not isinstance(array, types.NumpyFlatType):
            elements.check_masks(context, builder, self._typed(value), self._typed(index))
            return super().lower_getitem(resty, expr, value, index, signature)
        item = self._call(operator.getitem, *self._flat_place(value, index))
        return context.cast(builder, item[1], item[0], resty)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> Any:
        into, at, given = (self.typeof(x.name) for x in (target, index, value))
        numpy_checks.refuse_infinite_integer(self.context, self.builder, into, self._typed(value))
        if elements.is_element(into, at) and isinstance(given, types.Number | types.Boolean):
            context, builder = self.context, self.builder
            number = context.cast(builder, self.loadvar(value.name), given, into.dtype)
            place = elements.address(context, builder, self._typed(target), self._typed(index))
            return store_item(context, builder, into, number, place)
        if isinstance(into, types.NumpyFlatType):
            return self._call(
                operator.setitem, *self._flat_place(target, index), self._typed(value)
            )
        if isinstance(into, types.Array) and _is_basic(at) and _has_numbers(given):
            view = self._call(operator.getitem, self._typed(target), self._typed(index))
            if isinstance(view[0], types.Array):
                both = zip(view, self._typed(value), strict=True)
                slices.assign(self.context, self.builder, self.func_ir.func_id.func.on_cpu, *both)
                return self.decref(*view)
        numpy_checks.refuse_lost_fraction(self.context, self.builder, into, self._typed(value))
        elements.check_masks(self.context, self.builder, self._typed(target), self._typed(index))
        with ExitStack() as stack:
            if isinstance(into, types.Array):
                index = self._index_apart(stack, target, index)
            super().lower_setitem(target, index, value, signature)
        self._instead = {}
        return None

    def _index_apart(self, stack: ExitStack, target: Any, index: Any) -> Any:
        """A variable for `index` that writing to `target` can't change, as in `p[p] = x`."""
        (kind, value), builder = self._typed(index), self.builder
        is_tuple = isinstance(kind, types.BaseTuple)
        for at, own in enumerate(kind if is_tuple else [kind]):
            if isinstance(own, types.Array) and own.dtype == self.typeof(target.name).dtype:
                part = own, builder.extract_value(value, at) if is_tuple else value
                apart = slices.index_apart_from(self.context, builder, self._typed(target), part)
                copy = stack.enter_context(apart)
                value = builder.insert_value(value, copy, at) if is_tuple else copy
        name = f"{index.name}.apart"  # The target may be the very same variable.
        if name not in self.fndesc.typemap:
            self.fndesc.typemap[name] = kind
        self._instead = {name: value}
        return ir.Var(index.scope, name, index.loc)

    def lower_dynamic_raise(self, inst: Any) -> None:
        if self.func_ir.func_id.func.on_cpu:
            super().lower_dynamic_raise(inst)
        else:  # There is no allocator to carry values home with.
            words = tuple("?" if isinstance(x, ir.Var) else x for x in inst.exc_args)
            self.return_exception(inst.exc_class, words, loc=self.loc)

    def _lower_call_RecursiveCall(self, fnty: Any, expr: Any, signature: Any) -> Any:
        """A direct call. Numba's own looks for machine code of the function, and there is none."""
        context, callee = self.context, fnty.get_overloads(signature.args)
        values = self.fold_call_args(fnty, signature, expr.args, expr.vararg, expr.kws)
        name = context.mangler(
            callee.qualname, signature.args, abi_tags=self.fndesc.abi_tags, uid=callee.uid
        )
        kind = context.call_conv.get_function_type(signature.return_type, signature.args)
        function = cgutils.get_or_insert_function(self.module, kind, name)
        status, result = context.call_conv.call_function(
            self.builder, function, signature.return_type, signature.args, values
        )
        pass_on_error(context, self.builder, status)
        return numba.core.imputils.fix_returning_optional(
            context, self.builder, signature, status, result
        )

    def _typed(self, variable: Any) -> tuple[Any, Any]:
        return self.typeof(variable.name), self.loadvar(variable.name)

    def _call(self, function: Any, *arguments: tuple[Any, Any]) -> tuple[Any, Any]:
        context, typing = self.context, self.context.typing_context
        kind = typing.resolve_value_type(function)
        signature = kind.get_call_type(typing, tuple(x[0] for x in arguments), {})
        values = [
            context.cast(self.builder, value, own, wanted)
            for (own, value), wanted in zip(arguments, signature.args, strict=True)
        ]
        return signature.return_type, context.get_function(kind, signature)(self.builder, values)

    def _flat_place(self, flat: Any, index: Any) -> list[tuple[Any, Any]]:
        """Numba checks no index into `array.flat`."""
        size = self._call(len, self._typed(flat))[1]
        at = self.context.cast(self.builder, *reversed(self._typed(index)), types.intp)
        if self.typeof(index.name).signed:
            at = numba.cpython.slicing.fix_index(self.builder, at, size)
        cgutils.do_boundscheck(self.context, self.builder, at, size)
        return [self._typed(flat), (types.intp, at)]


def _is_basic(index: Any) -> bool:
    kinds = types.Integer, types.SliceType, types.EllipsisType
    return all(
        isinstance(x, kinds) for x in (index if isinstance(index, types.BaseTuple) else [index])
    )


def _has_numbers(value: Any) -> bool:
    if isinstance(value, types.BaseTuple):
        return len(value) > 0 and all(isinstance(x, types.Number | types.Boolean) for x in value)
    return isinstance(value, types.Array) and value.ndim > 0
