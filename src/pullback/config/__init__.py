"""Objects and whole training runs, built from TOML files.

## Values

- `{ type = "nn.Linear", args = [4, 2], bias = false }` calls a class or a function, and
  `{ type = "${table.drop}", args = ["id"] }` calls a method.
- `{ import = "nn.relu" }` is the function itself, or with arguments a `functools.partial` of it.
- `"${model.args.0}"` refers to another entry. Where the entries end, the reference continues into
  the object, by attribute, key or position.
- `"runs/lr-${optimizer.lr}"` puts values into a string. Write `$${` for a literal `${`.
- A TOML array is a list. For a tuple, write `{ type = "tuple", args = [["${x}", "${y}"]] }`.
- To read a secret from the environment, write `{ type = "os.getenv", args = ["SLACK_WEBHOOK"] }`.

A misspelt key, type or reference is an error, and so is a cycle of references or of includes. A
top-level entry that nothing reads gives a warning. `seed` is passed to `pb.random.seed` just before
the first entry is built. Files are UTF-8, with or without a byte order mark. Each may hold 1 MiB
and nest 64 levels deep.

## Names

A name starts with `pb`, `nn`, `optim`, `data` or `train`, with a built-in such as `len`, or with a
module. `models` means Pullback's, unless you have a module of that name. Modules are looked for on
Python's path, and then beside each of the config's files. The entry
`python_path = ["${here}/../src"]` names other folders to use in place of the latter.

## Includes and paths

`include` names one file or a list of files, relative to the file that contains it. Later files
override earlier ones, and the including file overrides them all. Tables are merged key by key,
unless their `type` changes, which drops the old arguments. Lists are replaced whole. Each file is
read once, and references are resolved after merging.

`"${here}"` is the folder of the file in which it is written, and is made absolute in
`resolved.toml`. Any other relative path starts from the current folder, as in a script.

## Overrides

On the command line, values are written as in TOML or Python, and anything else is a string. A
string that looks like a number needs its quotes, as in `'target="2024"'`.
`optimizer.type=optim.SGD` changes the type and keeps the arguments, while
`'optimizer={ type = "optim.SGD", lr = 0.1 }'` replaces the whole table. An override may add an
argument of an object or of the learner, or an entry that is referred to. Any other new key is an
error.

If a run continues under a changed config, the previous one is moved to `resolved-earlier/`. Webhook
URLs, and the passwords, tokens and signatures in other URLs, become `REDACTED` in saved configs and
in messages. A run from a saved config continues without its webhook unless you give the URL again.
"""

from pullback.config._config import Config, load
from pullback.config._errors import ConfigError

__all__ = ["Config", "ConfigError", "load"]
