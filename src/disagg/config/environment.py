"""References to the environment in a config's values, such as `${NAME}`.

Every way of writing one that we know is either expanded or refused. A reference that was taken literally would become
an API key or a token that anyone who has seen the file can use. No error here shows a value, or text that may be part
of a secret.
"""

import os
import re
from dataclasses import dataclass, field

_NAME = r"[A-Za-z_]\w*"
_DOLLAR = re.compile(
    rf"""\$(?:
        (?P<escape>\$)
      | \{{ \s* (?:env[:.])? (?P<braced>{_NAME}) (?: :- (?P<default>[^${{}}]*) | \s* ) \}}
      | \{{ oc\.env: (?P<omegaconf>{_NAME}) (?: , \s* (?P<omegaconf_default>[^${{}}'"]*) )? \}}
      | \( (?P<kubernetes>{_NAME}) \)
      | (?:env:)? (?P<bare>{_NAME})
      | (?P<unknown>[{{(])
    )""",
    re.VERBOSE | re.ASCII | re.IGNORECASE,
)
_TEMPLATES = {
    "{{ ... }}": r"\{\{[^{}]*\}\}",
    "<% ... %>": r"<%[^%]*%>",
    "%NAME%": rf"%(?![0-9a-f]{{2}}%){_NAME}(\([^%]*\))?%",  # %C3%A9 is part of a URL
    "!ENV": r"^!env",
    "os.environ/NAME": r"^(os\.environ|os\.getenv|process\.env)\b",
}
_PLACEHOLDERS = {  # refused only in a secret, as another key may mean them literally
    "env:NAME": rf"^\{{?env[:./(\[]+['\"]?{_NAME}",
    "{NAME}": rf"(?<!\$)\{{{_NAME}\}}",
    "{$NAME}": r"^\{\$\}$",
    "<NAME>": r"^<[\w-]+>$",
    "@NAME@": rf"^@{_NAME}@$",
    "__NAME__": rf"^__{_NAME}__$",
    "`command`": r"^`.*`$",
}
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|(API)?KEY|SECRET|PASS(WORD)?|CREDENTIALS?)(_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 4  # a shorter value would be found, and concealed, in all kinds of text
_ESCAPE = "For a dollar sign, write $$."


@dataclass(frozen=True)
class Expansion:
    text: str = field(repr=False)
    secrets: dict[str, str] = field(repr=False)  # by name, the variables in it that hold a secret or are named like one


def expand(text: str, *, is_secret: bool = False, allow_templates: bool = False) -> Expansion:
    """Replace each reference with its variable's value, which is not expanded again. Raises ValueError."""
    if not allow_templates:
        _refuse_other_forms(text, is_secret)
    secrets = {}

    def substitute(match: re.Match[str]) -> str:
        if match["escape"]:
            return "$"
        if match["unknown"]:
            form = "${...}" if match["unknown"] == "{" else "$(...)"
            raise ValueError(f"disagg cannot expand this {form}. Write ${{NAME}} or ${{NAME:-default}}. {_ESCAPE}")
        name = match["braced"] or match["omegaconf"] or match["kubernetes"] or match["bare"]
        value = _value(match, name, is_secret)
        if len(value.strip()) >= _SHORTEST_SECRET and (is_secret or _SECRET_NAME.search(name)):
            secrets[name] = value.strip()
        return value

    return Expansion(_DOLLAR.sub(substitute, text), secrets)


def is_plain(secret: str) -> bool:
    """Whether `expand` would give it back as it is."""
    return not _DOLLAR.search(secret) and _other_form(secret, is_secret=True) is None


def not_expanded(form: str) -> str:
    """The message that refuses this form of reference."""
    return f"disagg does not expand {form}. To take a value from the environment, write ${{NAME}}."


def _value(match: re.Match[str], name: str, is_secret: bool) -> str:
    value = os.environ.get(name)
    default = match["default"] if match["braced"] else match["omegaconf_default"]
    if not value and default is not None:
        value = default
    if value is not None and (value.strip() or not is_secret):
        return value

    state = "is empty" if name in os.environ else "is not set"
    if not match["bare"]:
        raise ValueError(f"the environment variable {name} {state}.")
    is_surely_a_name = match[0] == match.string.strip() and re.fullmatch(r"[A-Z_]+\d?", name)
    if is_secret and not is_surely_a_name:
        raise ValueError(f"what follows its $ is read as an environment variable, which {state}. {_ESCAPE}")
    raise ValueError(f"the environment variable {name} {state}. {_ESCAPE}")


def _refuse_other_forms(text: str, is_secret: bool) -> None:
    form = _other_form(_DOLLAR.sub(_blank, text), is_secret)
    if form:
        raise ValueError(not_expanded(form))


def _blank(match: re.Match[str]) -> str:
    """Reduce a reference that can be expanded to `$`, so that its braces are not taken for a template."""
    return match[0] if match["unknown"] else "$"


def _other_form(text: str, is_secret: bool) -> str | None:
    forms = _TEMPLATES | _PLACEHOLDERS if is_secret else _TEMPLATES
    for form, pattern in forms.items():
        if re.search(pattern, text.strip(), re.IGNORECASE | re.ASCII | re.DOTALL):
            return form
    return None
