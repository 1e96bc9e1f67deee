"""Listing a folder in which some key has `//`, a tab or the like in it.

obstore cannot name such a key, and fails the whole listing at it. So that folder is listed again
here, by the cloud's plain XML interface, and those keys are left out.
"""

import logging
import re
from urllib.parse import quote, unquote_plus, urlencode
from xml.etree import ElementTree

from agnoload.files.providers import Credential
from agnoload.files.remote.credentials import Client
from agnoload.files.remote.errors import Failure
from agnoload.files.remote.hub import Listing

logger = logging.getLogger("agnoload")

_UNREADABLE = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")
_SILENT_SECONDS = 60


def list_folder(root: str, client: Client, key: str) -> Listing | Failure:
    import requests

    credential = client.provider() if client.provider else {}
    if isinstance(credential, Failure):
        return credential
    is_azure, prefix = client.cloud == "az", f"{key}/" if key else ""
    query = {"prefix": prefix, "delimiter": "/"}
    if is_azure:
        query |= {"restype": "container", "comp": "list"}
    else:
        query |= {"list-type": "2", "encoding-type": "url"}
    found: Listing = {}
    while True:
        url, headers = _request(root, client, credential, urlencode(query, quote_via=quote))
        headers |= client.options.get("client_options", {}).get("default_headers", {})
        response = requests.get(url, headers=headers, timeout=_SILENT_SECONDS)
        response.raise_for_status()
        page = ElementTree.fromstring(response.content)
        decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
        for each in page.iterfind("Blobs/*" if is_azure else "*"):
            name = each.findtext("{*}Key") or each.findtext("{*}Name") or each.findtext("{*}Prefix")
            size = each.findtext("{*}Size") or each.findtext("*/Content-Length")
            tag = each.findtext("{*}ETag") or each.findtext("*/Etag") or ""
            if name and (name := decode(name)) != prefix:
                found[name] = None if name.endswith("/") else (int(size or 0), tag.strip('"'))
        if not (more := page.findtext("{*}NextContinuationToken") or page.findtext("NextMarker")):
            break
        query["marker" if is_azure else "continuation-token"] = more
    if odd := [name for name in found if _UNREADABLE.search(name.removesuffix("/"))]:
        logger.warning(
            f"Left out of {root}/{key}: {len(odd):,} of its keys, such as {odd[0]!r}. A key with "
            "//, a . or .. between slashes, or a control character cannot be read. Rename any "
            "that are data."
        )
    return {name.removesuffix("/"): found[name] for name in found.keys() - set(odd)}


def _request(
    root: str, client: Client, credential: Credential, query: str
) -> tuple[str, dict[str, str]]:
    """The URL of one page, and the headers that sign for it."""
    bucket, _, host = root.partition("://")[2].partition("@")
    is_public = client.is_on("skip_signature")
    if client.cloud == "s3":
        region = client.setting("region", "default_region") or "us-east-1"
        endpoint = client.setting("endpoint_url_s3", "endpoint_url", "endpoint")
        folder = "" if endpoint and client.is_on("virtual_hosted_style_request") else bucket
        url = f"{(endpoint or f'https://s3.{region}.amazonaws.com').rstrip('/')}/{folder}?{query}"
        return url, {} if is_public else _signed_for_s3(url, client, credential, region)
    token = credential.get("token") or client.setting("bearer_token", "token")
    headers = {"Authorization": f"Bearer {token}"} if token and not is_public else {}
    if client.cloud == "gs":
        endpoint = client.setting("base_url") or "https://storage.googleapis.com"
    else:
        account = host.partition(".")[0] or client.setting("account_name")
        endpoint = client.setting("endpoint") or f"https://{account}.blob.core.windows.net"
        headers["x-ms-version"] = "2023-11-03"
        if signature := client.setting("sas_key", "sas_token"):
            query += f"&{signature.lstrip('?')}"
    return f"{endpoint.rstrip('/')}/{bucket}?{query}", headers


def _signed_for_s3(url: str, client: Client, credential: Credential, region: str) -> dict[str, str]:
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    keys = [credential.get(n) or client.setting(n) for n in ("access_key_id", "secret_access_key")]
    token = credential.get("token") if credential else client.setting("session_token", "token")
    payer = {"x-amz-request-payer": "requester"} if client.is_on("request_payer") else {}
    request = AWSRequest("GET", url, payer)
    S3SigV4Auth(Credentials(*keys, token or None), "s3", region).add_auth(request)
    return dict(request.headers)
