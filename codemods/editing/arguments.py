"""Adds and removes a call's arguments, keeping its layout of commas, line breaks and comments."""

import libcst as cst

_NO_SPACE = cst.SimpleWhitespace("")


def added(call: cst.Call, new: cst.Arg, position: int | None) -> cst.Call:
    args = [_with_own_parentheses(arg) for arg in call.args]
    if position is None:
        position = (
            len(args) if new.keyword or new.star else sum(not a.keyword and a.star != "**" for a in args)
        )
    if position < len(args) or not args:
        one_per_line = isinstance(call.whitespace_before_args, cst.ParenthesizedWhitespace) and _all_broken(
            args
        )
        args.insert(position, new.with_changes(comma=_separator(call)) if one_per_line and args else new)
        return call.with_changes(args=args)
    last = args[-1]
    on_its_own_line = isinstance(last.comma, cst.Comma) and _all_broken(args) and not _has_comment(last.comma)
    separator = _separator(call) if on_its_own_line else cst.MaybeSentinel.DEFAULT
    args[-1] = last.with_changes(comma=separator, whitespace_after_arg=_NO_SPACE)
    args.append(new.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg))
    return call.with_changes(args=args)


def without(call: cst.Call, index: int) -> cst.Call:
    args = list(call.args)
    gone = args.pop(index)
    if args and index == len(args) and not _has_comment(args[-1].comma):
        args[-1] = args[-1].with_changes(comma=gone.comma, whitespace_after_arg=gone.whitespace_after_arg)
    return call.with_changes(args=args)


def _with_own_parentheses(arg: cst.Arg) -> cst.Arg:
    if isinstance(arg.value, cst.GeneratorExp) and not arg.value.lpar:
        return arg.with_changes(value=arg.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    return arg


def _breaks_line(comma: cst.Comma | cst.MaybeSentinel) -> bool:
    return isinstance(comma, cst.Comma) and isinstance(comma.whitespace_after, cst.ParenthesizedWhitespace)


def _all_broken(args: list[cst.Arg]) -> bool:
    return all(_breaks_line(arg.comma) for arg in args)


def _has_comment(comma: cst.Comma | cst.MaybeSentinel) -> bool:
    return isinstance(comma, cst.Comma) and "#" in cst.Module([]).code_for_node(comma)


def _separator(call: cst.Call) -> cst.Comma | cst.MaybeSentinel:
    """A comma and a line break, indented as the call's first argument is."""
    opening = call.whitespace_before_args
    if not isinstance(opening, cst.ParenthesizedWhitespace):
        return cst.MaybeSentinel.DEFAULT
    return cst.Comma(
        whitespace_after=cst.ParenthesizedWhitespace(indent=opening.indent, last_line=opening.last_line)
    )
