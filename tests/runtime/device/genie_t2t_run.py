"""Stands in for `genie-t2t-run`, which the wheel lacks. The work is done by the real libGenie.so.

It takes the same flags and prints the same markers. The library is found on LD_LIBRARY_PATH.
"""

import argparse
import ctypes
import os
import sys
from pathlib import Path

MARKERS = {0: "[COMPLETE]: ", 1: "[BEGIN]: ", 2: "", 3: "[END]\n", 4: "[ABORT]: "}
TextCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
TokenCallback = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint32), ctypes.c_uint32, ctypes.c_int, ctypes.c_void_p
)


def say(text):
    os.write(1, text if isinstance(text, bytes) else text.encode())


def check(status, what):
    if status < 0:
        print(f"Failed to {what}.", file=sys.stderr, flush=True)
        os._exit(1)


@TextCallback
def on_text(text, code, _):
    say(MARKERS[code].encode() + (text or b""))


@TokenCallback
def on_tokens(tokens, count, code, _):
    say(MARKERS[code] + "".join(f"{token} " for token in (tokens[:count] if tokens else ())))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config", type=Path, required=True)
    parser.add_argument("--prompt_file", type=Path)
    parser.add_argument("-tok", "--tokens_file", type=Path)
    args = parser.parse_args()
    genie, config, dialog = ctypes.CDLL("libGenie.so"), ctypes.c_void_p(), ctypes.c_void_p()
    say(f"Using libGenie.so version {genie.Genie_getApiMajorVersion()}\n\n")
    status = genie.GenieDialogConfig_createFromJson(args.config.read_bytes(), ctypes.byref(config))
    check(status, "create the dialog config")
    check(genie.GenieDialog_create(config, ctypes.byref(dialog)), "create the dialog")
    if args.tokens_file:
        words = args.tokens_file.read_text().split()
        say(f"[PROMPT TOKENS]: {' '.join(words)} \n")
        tokens = (ctypes.c_uint32 * len(words))(*map(int, words))
        check(genie.GenieDialog_tokenQuery(dialog, tokens, len(words), 0, on_tokens, None), "query")
    else:
        say(b"[PROMPT]: " + (prompt := args.prompt_file.read_bytes()) + b"\n\n")
        check(genie.GenieDialog_query(dialog, prompt, 0, on_text, None), "query")
    say("\n")
    genie.GenieDialog_free(dialog)


if __name__ == "__main__":
    main()
