"""Finding the repository on the Hugging Face Hub that a run may be uploaded to."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.harness.errors import UserError, require
from cleanrl_utils.harness.sharing.clean_copy import run_identity
from cleanrl_utils.harness.sharing.redaction import redact_text
from cleanrl_utils.harness.storage.experiment import digest


class Repository(NamedTuple):
    name: str  # with its owner
    commit: str  # its latest, when it was found to be free


def repository_name(args: Any, ending: str = "") -> str:
    """CleanRL's, in the characters and the length that the Hub allows."""
    words = f"{redact_text(args.env_id)}-{redact_text(args.exp_name)}"
    experiment = re.sub(r"\W+", "-", words, flags=re.ASCII)[: 80 - len(ending)].strip("-")
    return f"{args.hf_entity}/{experiment}-seed{args.seed}{ending}".lstrip("/")


def check_write_access(account: dict[str, Any], entity: str) -> None:
    """`account` is the Hub's answer to `whoami`. What that does not say is left for the upload to find."""
    owner = entity or account["name"]
    token = account.get("auth", {}).get("accessToken", {})
    if "fineGrained" in token:
        scopes = token["fineGrained"].get("scoped", [])
        writable = [scope["entity"].get("name", owner) for scope in scopes if allows_writing(scope["permissions"])]
    elif token.get("role") == "read":
        writable = []
    else:
        teams = account.get("orgs", [{"name": owner}])
        writable = [account["name"], *(team["name"] for team in teams if team.get("roleInOrg") != "read")]
    can_write = owner.lower() in [name.partition("/")[0].lower() for name in writable]
    fix = "log in with a token that has write access, or choose another --hf-entity"
    require(can_write, f"the Hugging Face token cannot write to the repositories of {owner}: {fix}")


def allows_writing(permissions: list[str]) -> bool:
    return any(name.startswith("repo.") and name.endswith(".write") for name in permissions)


def choose_repository(api: Any, args: Any, folder: Path, copy: Path) -> Repository:
    """The one with the usual name if it is free or has this run, and else one whose name is this run's alone.

    A repository's visibility is never changed, since that would reveal its history too.
    """
    private = not args.hf_public
    identities = [run_identity(copy), run_identity(folder)]  # Release 0.2.0 uploaded the folder as it was.
    for ending in ("", f"-{digest([run_identity(copy), private])}"):
        name = api.create_repo(repository_name(args, ending), private=private, exist_ok=True).repo_id
        info = api.model_info(name)
        is_empty = all(file.rfilename == ".gitattributes" for file in info.siblings)
        if info.private == private and (is_empty or uploaded_identity(api, name, info.sha) in identities):
            return Repository(name, info.sha)
    reason = "holds something else" if info.private == private else f"is not {'private' if private else 'public'}"
    raise UserError(f"{folder} was not uploaded, since {name} {reason}: change that on the Hub, and repeat the command")


def uploaded_identity(api: Any, name: str, commit: str) -> list[Any] | None:
    """None if the repository holds no run folder. Its code is read, and never run."""
    with tempfile.TemporaryDirectory() as cache:
        wanted = {"allow_patterns": ["config.json", "*.py"], "ignore_patterns": ["cleanrl_utils/*"]}
        folder = Path(api.snapshot_download(name, revision=commit, cache_dir=cache, **wanted))
        try:
            return run_identity(folder)
        except (UserError, FileNotFoundError):
            return None
