"""What counts as keeping a promise: additions are fine, and English may be rewritten.

A recording is a pattern. It is the release's output, with a marker such as `<string>` in place of
each value that is not held, `{"<each>": [forms]}` for a list whose length is not held, and
`{"<values>": [forms]}` for a mapping whose keys are data.
"""

import math

# These hold sentences, even when they are empty or have one word. So does any text with a space.
PROSE = {
    *("answers", "caveats", "causes", "cut_short", "description", "doubts", "load_evidence"),
    *("meaning", "message", "missed", "needed", "notes", "reason", "regressions", "slow_evidence"),
    *("fix", "sql", "transport_evidence", "warnings"),
}
# The values that a live run gives every time. Of the rest, only the type is held.
STABLE = {
    *("exit", "exit_agrees", "true", "passed", "stored_verdict", "junit_failures"),
    *("format", "type", "run_id", "name", "labels", "seed", "verdict", "outcome", "finished"),
    *("backend", "transport", "failure", "culprit", "looked_for", "before", "faults", "counts"),
    *("resumes", "steps_completed", "pairs_tested", "pairs_possible", "types"),
}
# The exceptions within those.
VARYING = {
    *("detected_after_s", "hosts", "machines", "nics", "kubernetes_nodes", "gpu_uuids"),
    *("rank", "row"),
}
# In a live run, these lists may be empty, and these mappings have the machine's own keys.
MAY_BE_EMPTY = {"consequences", "nics", "xids", "stragglers", "slow_links", "loaded", "series"}
KEYED_BY_DATA = {"gained", "host_trials", "versions"}

TYPES = {
    "<boolean>": (bool,),
    "<integer>": (int,),
    "<number>": (float, int),
    "<string>": (str,),
}


def pattern_of(seen, exact):
    """The pattern of one case of the probe. Its stderr is only there to explain a failure."""
    kept = {key: value for key, value in seen.items() if key != "stderr"}
    return _pattern(kept, "", exact, live=not exact, stable=set() if exact else STABLE)


def _pattern(value, key, exact, live, stable):
    if key == "column_types":
        return value
    if key in PROSE and not isinstance(value, dict):
        exact = False
    elif live:
        exact = (exact or key in stable) and key not in VARYING
    if isinstance(value, dict):
        if live and key in KEYED_BY_DATA:
            return {"<values>": _forms(value.values(), live)}
        return {name: _pattern(item, name, exact, live, stable) for name, item in value.items()}
    if isinstance(value, list):
        is_prose = key in PROSE or (key == "evidence" and all(type(one) is str for one in value))
        if exact and not is_prose:
            return [_pattern(item, "", exact, live, stable) for item in value]
        least = 0 if is_prose or key in MAY_BE_EMPTY else min(len(value), 1)
        return {"<each>": _forms(value, live), "<least>": least}
    if value is None:
        return None if exact else "<any>"
    if exact and not (isinstance(value, str) and " " in value):
        return value
    return next(marker for marker, types in TYPES.items() if type(value) is types[0])


def _forms(items, live):
    forms = []
    for item in items:
        if (form := _pattern(item, "", False, live, stable=set())) not in forms:
            forms.append(form)
    return forms


def differences(then, now, path=""):
    """Yield a path and a complaint for each place where `now` does not fit the pattern."""
    if isinstance(then, dict) and "<each>" in then:
        if not isinstance(now, list) or len(now) < then["<least>"]:
            yield path, f"was a list of {then['<least>']} or more, and is {now!r:.200}"
        else:
            yield from _misfits(then["<each>"], now, path)
    elif isinstance(then, dict):
        if not isinstance(now, dict):
            yield path, f"was an object, and is {now!r:.200}"
        elif "<values>" in then:
            yield from _misfits(then["<values>"], now.values(), path)
        else:
            for key, value in then.items():
                if key in now:
                    yield from differences(value, now[key], f"{path}/{key}")
                else:
                    yield f"{path}/{key}", "is gone"
    elif isinstance(then, list):
        yield from _list_differences(then, now, path)
    elif not _fits(then, now):
        yield path, f"was {then!r}, and is {now!r:.200}"


def _list_differences(then, now, path):
    if not isinstance(now, list):
        yield path, f"was a list, and is {now!r:.200}"
    elif path == "/json/columns":
        yield from ((f"{path}/{name}", "is gone") for name in then if name not in now)
    elif len(now) != len(then):
        yield path, f"had {len(then)} items, and has {len(now)}: {now!r:.200}"
    elif path == "/json/rows":
        # SQL gives rows in any order.
        left = list(now)
        for row in then:
            match = next((one for one in left if not any(differences(row, one))), left[0])
            left.remove(match)
            yield from differences(row, match, f"{path}/*")
    else:
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}/{index}")


def _misfits(forms, items, path):
    for item in items:
        tries = (list(differences(form, item, f"{path}/*")) for form in forms)
        yield from min(tries, key=len, default=[])


def _fits(then, now):
    if then == "<any>":
        return True
    if then in TYPES:
        return type(now) in TYPES[then]
    if isinstance(then, float):
        return type(now) in TYPES["<number>"] and math.isclose(then, now, rel_tol=1e-6)
    return type(now) is type(then) and now == then


def narrowings(then, now):
    """Yield a path and a complaint for each input that the rules `then` took and `now` refuse."""
    for path, old in then.items():
        if (new := now.get(path)) is None:
            yield path, "is gone"
            continue
        if lost := sorted(set(old.get("accepts", ())) - set(new.get("accepts", ()))):
            yield path, f"no longer accepts {', '.join(lost)}"
        if "default" in old and new.get("default") != old["default"]:
            yield path, f"had the default {old['default']!r}, and has {new.get('default')!r}"
        if new.get("min", -math.inf) > old.get("min", -math.inf):
            yield path, f"now refuses values below {new['min']}"
        if new.get("max", math.inf) < old.get("max", math.inf):
            yield path, f"now refuses values above {new['max']}"
    for path, new in now.items():
        has_users = path.rpartition("/")[0] in then
        if has_users and new.get("required") and not then.get(path, {}).get("required"):
            yield path, "is now required"
