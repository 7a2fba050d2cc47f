"""The word splits that GPT-1's weights were trained on, as a plain `tokenizers` pipeline.

OpenAI cleaned text with ftfy, put spaces around most punctuation, split words with spaCy,
lower-cased them and applied BPE. Hugging Face's tokenizer.json splits as BERT does, so it never
emits `n't`, `'s`, `mr.` or the newline. The patterns here (Oniguruma syntax) stand in for ftfy and
spaCy. They leave out ftfy's repairs (mojibake, HTML entities, ligatures, full-width forms) and
spaCy's rules for URLs and emoticons. No word's tokens depend on anything beyond the white space
around it, so a long text may be cut after any word and encoded in parts.
"""

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

_PLAIN_FORMS = {
    r"[\x00-\x08\x0e-\x1f\x7f\x{feff}](?=\S)": "",  # before white space, _GAP skips them
    r"\r(?!\n)|[\x{2028}\x{2029}]": "\n",
    r"[‘’‚‛ʼ´]": "'",
    r"[“”„‟]": '"',
    r"[–—―]": "-",
    r"…": "...",
}

# The insides of character classes.
_GAP = r"\s\x00-\x1f\x7f\x{feff}"
_SPACED = r"""\-~/|!";?+,()*\[\]{}_"""  # OpenAI puts spaces around these
_SYMBOL = r"[\p{So}&&[^\x{fffc}]]"  # a token wherever it stands
_EDGE = rf"':<>#&`«»¡¿·{_SYMBOL}"  # spaCy peels these off both ends of a word
_LEADING = rf"{_EDGE}§%=$£€¥"
_BREAK = _GAP + _SPACED

# Only peelable marks lie between here and the end of the word. The bound keeps a long run of marks
# from taking quadratic time.
_END = rf"(?=(?:'[sS]|[{_EDGE}.]){{0,12}}(?![^{_BREAK}]))"

_ABBREVIATIONS = r"""
    [a-z] a\.m p\.m e\.g i\.e v\.s vs co E\.g I\.e Ph\.D Co Corp Inc Ltd Bros
    Mr Mrs Ms Messrs Dr Prof Jr St Mt Adm Gen Gov Rep Rev Sen
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
    Ak Ala Ariz Ark Calif Colo Conn Del Fla Ga Ia Id Ill Ind Kan Kans Ky La Mass Md Mich Minn Miss
    Mo Mont Neb Nebr Nev Okla Ore Pa Tenn Va Wash Wis
"""
_AUXILIARIES = """
    ai are ca could dare did do does had has have is may might must need ought sha should was were
    wo would
"""
_PLURALS = "you we they who what when where why how there these those"
_PRONOUNS = f"{_PLURALS} i he she it that this"
_UNITS = "[kdcmn]?m ha yd in ft [km]?g t lb oz kmh mph [kmgt]b [KMGT]B? [%$£€¥]"


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


def _after_exactly(words: str) -> str:
    """Just after one of `words`, where it is not the tail of a longer word."""
    inside = "[0-9A-Za-zÀ-ž]"
    forms = (f"(?<={word})(?<!{inside}{word}|{inside}['.]{word})" for word in words.split())
    return f"(?:{'|'.join(forms)})"


def _after(words: str) -> str:
    """The same in lower or title case, but not in upper: spaCy leaves DON'T whole."""
    return _after_exactly(" ".join(f"[{w[0].upper()}{w[0]}]{w[1:]}" for w in words.split()))


# Lower-casing has to come before pre-tokenizing, so the splits that depend on case are marked
# first, with a character that the pre-tokenizer drops.
_CUT = "\x1f"
_ABBREVIATED = _after_exactly(_ABBREVIATIONS)
_CASED_CUTS = (
    # Full stops: at the end of a word, then between two sentences that lack a space.
    rf"(?=\.(?!\.){_END})(?<=[\p{{Ll}}\d%'<>:#&`»]|\p{{Lu}}\p{{Lu}})"
    rf"(?!{_ABBREVIATED})(?<!\d[ap]\.m)",
    rf"(?=\.[\p{{Lu}}'`])(?<=[\p{{Ll}}'`])(?!{_ABBREVIATED}|(?<=Ph)\.D)",
    r"(?<=\p{Ll}\.)(?=\p{Lu})(?<!Ph\.)",
    # Contractions. Most of them split without their apostrophe too, unless that spells a word.
    rf"(?=n'?t(?:'ve)?{_END}){_after(_AUXILIARIES)}",
    rf"(?='(?:ll|d)(?:'ve)?{_END}){_after(_PRONOUNS)}",
    rf"(?='?ve{_END})(?:(?<=n't|'d|'ll)|{_after(_PLURALS + ' i could might must should would')})",
    rf"(?='re{_END}){_after(_PLURALS)}",
    rf"(?=(?:re|ll){_END}){_after('you they')}",
    rf"(?=s{_END}){_after('he she who what when where why how there that')}",
    rf"(?=d{_END}){_after('i you he it we they')}",
    rf"(?='?m{_END}){_after('i')}",
    rf"(?=not{_END}){_after('can')}",
    rf"(?=na{_END}){_after('gon')}",
    rf"(?=ta{_END}){_after('got')}",
    # Amounts and times: 5km, 10%, 9am.
    rf"(?<=\d)(?={_any_of(_UNITS)}{_END})",
    rf"(?<=\d)(?=[ap](?:m|\.m\.){_END}){_after_exactly('[1-9] 1[0-2]')}(?<!:\d|:\d\d)",
)
# Most positions fail this one test, which spares them all the others.
_MAY_CUT = rf"(?:(?=[.']|(?:n'?t|not|[nt]a|[vr]e|ll|[sdm])(?![a-z]))|(?<=[\d.]))(?<![{_GAP}])"

_ELISIONS = "'' 's 'd 'll 're 'em 'bout 'cause 'cos 'coz 'cuz 'nuff ol' doin' goin' havin' lovin'"
_INFIX = rf"\.\.|{_SYMBOL}|[:<>=](?=\p{{L}})(?<=[\p{{L}}\d].)"
_SUFFIX = rf"(?:'s|[{_EDGE}]){_END}"
_TOKENS = (
    rf"[a-z]++(?![^{_BREAK}])",  # the common case first
    r"\n(?![^\S\n]*\n)",  # blank lines count as one newline
    rf"(?<={_CUT})(?:\.|'(?:ve|m))",  # whole only when cut from a word
    rf"-+|~+|/+|\|+|\.\.+|[{_SPACED}]",  # spaCy keeps only these runs whole
    rf"(?:{_any_of(_ELISIONS)}|(?:no|nu|some)thin'){_END}",
    rf"(?:us|[ca])\$|[{_LEADING}]",
    rf"[^{_BREAK}](?:[a-z]++|(?!{_INFIX}|{_SUFFIX})[^{_BREAK}])*+",  # any other word
)

# Decoding. Whether a space precedes a token depends on that token and earlier ones alone, so
# decoding more tokens only ever appends to the text.
_JOIN = "\x08"  # takes away the space before it
_JOINS_LEFT = r"[.,;:!?%)\]}/\n-]|\.\.+|n't|'(?:s|d|m|re|ll|ve)|000|[nt]a"
_JOINS_RIGHT = r"[(\[{$£€#/\n‘]"
_TOKEN_EDITS = {
    r"</w>\z": " ",
    rf"\A(?=(?:{_JOINS_LEFT}) \z)": _JOIN,
    r"\A'(?= \z)": "‘",  # tells a quotation mark from an apostrophe in a word
}
_TEXT_EDITS = {
    # Every second quotation mark closes, but one that starts a line always opens.
    r'"[^"]*+(?<!\n )\K"': _JOIN + '"',
    r"(?<!s )‘[^‘]*+(?<!\n )\K‘": _JOIN + "'",
    r"(?<=s )‘": _JOIN + "'",  # the boys' books
    rf"(?<!\bgon ){_JOIN}(?=na )|(?<!\bgot ){_JOIN}(?=ta )": "",  # only in gonna, gotta
    rf' ?{_JOIN}| \z|(?<={_JOINS_RIGHT}|{_JOIN}-) |(?<=")(?<!{_JOIN}") ': "",
    "‘": "'",
}


def with_openai_splitting(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of Hugging Face's GPT-1 `tokenizer` that splits text as OpenAI's code did.

    Unlike that code, it keeps a newline at either end of the text.
    """
    result = Tokenizer.from_str(tokenizer.to_str())
    result.normalizer = normalizers.Sequence(
        [
            normalizers.NFC(),
            *(normalizers.Replace(Regex(old), new) for old, new in _PLAIN_FORMS.items()),
            normalizers.Replace(Regex(f"{_MAY_CUT}(?:{'|'.join(_CASED_CUTS)})"), _CUT),
            normalizers.Lowercase(),
        ]
    )
    result.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(_TOKENS)), "removed", invert=True)
    result.decoder = decoders.Sequence(
        [
            *(decoders.Replace(Regex(old), new) for old, new in _TOKEN_EDITS.items()),
            decoders.Fuse(),
            *(decoders.Replace(Regex(old), new) for old, new in _TEXT_EDITS.items()),
        ]
    )
    return result
