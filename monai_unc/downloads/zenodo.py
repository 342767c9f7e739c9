"""The MD5 that Zenodo lists for each file of a record."""

import json
import re
from http.client import HTTPException

from monai_unc.downloads.transfer import request, with_retries

SITE = "https://zenodo.org"


def record_url(file_url: str) -> str | None:
    """None for a file that is not Zenodo's."""
    match = re.match(rf"{re.escape(SITE)}/records?/(\d+)/files/", file_url)
    return f"{SITE}/api/records/{match[1]}" if match else None


def listed_md5(record: str, file_name: str) -> str:
    """The API has had two forms: ``key`` with ``md5:VALUE``, and ``filename`` with the bare value."""

    def read() -> bytes:
        with request(record, {"Accept": "application/json"}) as response:
            return response.read()

    try:
        listed = {
            each.get("key") or each["filename"]: each["checksum"] for each in json.loads(with_retries(read))["files"]
        }
        md5 = listed[file_name].removeprefix("md5:")
    except (ValueError, KeyError, TypeError, AttributeError):
        md5 = ""
    if not re.fullmatch(r"[0-9a-f]{32}", md5):
        raise HTTPException(f"{record} lists no MD5 for it")
    return md5
