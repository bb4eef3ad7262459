"""The JSON Schema of a format, and through it every fault of a file that the typed loader refused."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any, TypeVar
from uuid import UUID

import msgspec
from jsonschema import Draft202012Validator, ValidationError, validators

from umd.files.diagnostics import MAX_FAULTS, Diagnostic, Place, quoted
from umd.files.errors import did_you_mean, nearest
from umd.files.jsonc import EXTENSION_KEY

Descriptor = TypeVar("Descriptor", bound=msgspec.Struct)

# Stand-ins for members that nothing else depends on, so that a fault in one does not hide the faults of the rest.
_SOUND_HEADER = {"id": UUID(int=0), "name": "not:named"}
_INDEPENDENT = ("version", "revision", "sdk_version", "allow_override_shape")
_COUNTS = {"minItems": "at least", "maxItems": "at most", "maxProperties": "at most"}

_TYPE_WORDS = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "a string",
}


def _capped(keyword: str) -> Callable[..., Iterator[ValidationError]]:
    return lambda *arguments: islice(Draft202012Validator.VALIDATORS[keyword](*arguments), MAX_FAULTS)


# Under "anyOf", every fault of a long list or map would be collected before the first is given.
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {keyword: _capped(keyword) for keyword in ("items", "additionalProperties", "propertyNames")},
    # JSON Schema counts 2.0 as an integer, and the typed loader does not.
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int),
)


@cache
def json_schema(kind: type[msgspec.Struct]) -> dict[str, Any]:
    schema = msgspec.json.schema(kind)
    for definition in schema["$defs"].values():
        if definition.get("additionalProperties") is False:
            definition["patternProperties"] = {EXTENSION_KEY.pattern: {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def salvage(
    members: dict[str, Any],
    kind: type[Descriptor],
    refusal: msgspec.ValidationError,
    place: Place,
    faults: list[Diagnostic],
) -> Descriptor | None:
    """Reports every fault. Where only key names or the header are wrong, gives the descriptor as it was meant."""
    validator = _Validator(json_schema(kind), format_checker=Draft202012Validator.FORMAT_CHECKER)
    errors = list(islice(_causes(validator.iter_errors(members)), MAX_FAULTS))
    faults += [fault for error in errors for fault in _describe(error, place)] or [place.error(str(refusal))]
    for error in errors:
        if error.validator == "additionalProperties":
            for key, meant in _unknown_keys(error).items():
                value = _members(error).pop(key)
                if meant:
                    _members(error)[meant] = value
        elif error.absolute_path and error.absolute_path[0] in _INDEPENDENT:
            members.pop(str(error.absolute_path[0]), None)
    try:
        return msgspec.convert(members | _SOUND_HEADER, kind)
    except msgspec.ValidationError:
        return None


def _members(error: ValidationError) -> dict[str, Any]:
    assert isinstance(error.instance, dict)
    return error.instance


def _schema(error: ValidationError) -> dict[str, Any]:
    assert isinstance(error.schema, dict)
    return error.schema


def _causes(errors: Iterable[ValidationError]) -> Iterator[ValidationError]:
    """Replaces "none of the alternatives fits" by the faults of the alternative that the author meant."""
    for error in errors:
        meant = sorted(_meant_branches(error), key=len)
        yield from _causes(meant[0]) if meant else [error]


def _meant_branches(error: ValidationError) -> list[list[ValidationError]]:
    """The faults of each alternative whose type and tag the value has."""
    branches: dict[Any, list[ValidationError]] = {}
    for cause in error.context or ():
        branches.setdefault(cause.relative_schema_path[0], []).append(cause)
    return [causes for causes in branches.values() if not any(map(_rules_out_branch, causes))]


def _rules_out_branch(error: ValidationError) -> bool:
    is_tag = error.validator == "enum" and len(error.relative_path) == 1 and len(_schema(error)["enum"]) == 1
    fits_nothing = error.validator == "type" or (error.validator == "anyOf" and not _meant_branches(error))
    return is_tag or (fits_nothing and not error.relative_path)


def _unknown_keys(error: ValidationError) -> dict[str, str | None]:
    """Each unknown key, with the missing one that it is near to."""
    known, members = _schema(error)["properties"], _members(error)
    unknown = islice((key for key in members if key not in known), MAX_FAULTS)
    return {key: nearest(key, known.keys() - members.keys()) for key in unknown}


def _describe(error: ValidationError, root: Place) -> Iterator[Diagnostic]:
    place = Place(root.document, (*root.path, *error.absolute_path))
    if error.validator == "additionalProperties":
        for key, meant in _unknown_keys(error).items():
            hint = (
                f'; did you mean "{meant}"?' if meant else f"; the keys are {', '.join(_schema(error)['properties'])}"
            )
            yield place.key(key).error(f"unknown key {quoted(key)}{hint}")
    elif error.validator == "required":
        misspelt = _unknown_keys(error).values()
        for key in _schema(error)["required"]:
            if key not in _members(error) and key not in misspelt:
                yield place.error(f'"{key}" is required')
    elif bound := _COUNTS.get(str(error.validator)):
        entries = f"{error.validator_value} {'entry' if error.validator_value == 1 else 'entries'}"
        yield place.error(f"expected {bound} {entries}, found {len(error.instance)}")  # type: ignore[arg-type]
    else:
        culprits = [*_wrong_tags(error)] or [error]
        value, place = culprits[0].instance, Place(root.document, (*root.path, *culprits[0].absolute_path))
        choices = [str(choice) for culprit in culprits for choice in _schema(culprit).get("enum", ())]
        expected = " or ".join(dict.fromkeys(word for culprit in culprits for word in _expected(culprit)))
        yield place.error(f"expected {expected}, found {quoted(value)}{did_you_mean(str(value), choices)}")


def _wrong_tags(error: ValidationError) -> Iterator[ValidationError]:
    for cause in error.context or ():
        yield from [cause] if cause.validator == "enum" else _wrong_tags(cause)


def _expected(error: ValidationError) -> Iterator[str]:
    schema = _schema(error)
    if error.context:
        for cause in error.context:
            yield from _expected(cause)
    elif "enum" in schema:
        yield from map(quoted, schema["enum"])
    elif schema.get("format") == "uuid":
        yield "a UUID"
    elif "pattern" in schema:
        yield schema.get("description", f"text like {schema['pattern']}")
    elif error.validator != "type":
        yield f"a value with {error.validator} {error.validator_value}"
    elif schema["type"] != "null":
        yield _TYPE_WORDS[schema["type"]]
