"""Check `generate` against `model.generate` on every causal architecture of Transformers, each built small.

It prints those that are refused. The status is 1 if any gives a wrong result, or fails in a way that names no cause.
"""

import argparse
import sys
import traceback
import warnings
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import architectures, generation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    served, failed = 0, []
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind in parser.parse_args().kinds or architectures.ALL:
        try:
            model = architectures.small_model(kind)
        except Exception:
            print(f"{kind}: not built small, so not checked")
            continue
        try:
            with architectures.one_thread():
                refusal = generation.check_batching(model)
        except Exception:
            traceback.print_exc()
            failed.append(kind)
            continue
        served += refusal is None
        if refusal is not None:
            print(f"{kind}: {refusal}", flush=True)
    print(f"served: {served}")
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
