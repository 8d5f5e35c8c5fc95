"""Prints the current AWS profile as JSON. The core runs this file by its path, in a process of its own."""

import json
import os
import sys
from typing import Any

# The core knows these itself, and renews them as they expire.
ROLES_OF_THE_MACHINE = ("container-role", "iam-role")


def resolve() -> dict[str, Any]:
    """Returns the profile's region, endpoint and keys. A profile with no keys leaves them to the machine's role."""
    try:
        from botocore.session import Session
    except ModuleNotFoundError:
        if os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE"):
            sys.exit("reading one takes botocore. Run: pip install 'tokpack[aws]'")
        return {}
    session = Session()
    chain = session.get_component("credential_provider")
    for name in ROLES_OF_THE_MACHINE:
        chain.remove(name)
    config = session.get_scoped_config()
    service = session.full_config.get("services", {}).get(config.get("services"), {}).get("s3", {})
    credentials = session.get_credentials()
    keys = credentials and credentials.get_frozen_credentials()
    return {
        "region": session.get_config_variable("region"),
        "endpoint": service.get("endpoint_url") or config.get("endpoint_url"),
        "keys": keys and [keys.access_key, keys.secret_key, keys.token],
    }


if __name__ == "__main__":
    # This file's neighbours must not pass for the modules that botocore imports.
    sys.path = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    try:
        print(json.dumps(resolve()))
    except Exception as error:  # botocore raises its own errors, its HTTP library's and those of a profile's programs.
        sys.exit(
            f"{str(error).strip().rstrip('.')}. Check it with `aws sts get-caller-identity`, or run `aws sso login`"
        )
