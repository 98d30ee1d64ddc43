"""As much of Cloud Storage as Google's Python client, TensorFlow and Arrow use, on loopback.

It counts requests, connections and bytes, and can delay every answer. TensorFlow's client has Google's addresses built
in, so the emulator also acts as its HTTPS proxy: it answers a tunnel itself, with a certificate of its own.
"""

import base64
import contextlib
import dataclasses
import datetime
import email
import http.server
import json
import re
import ssl
import threading
import time
import urllib.parse
import uuid

import google_crc32c
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

GOOGLE_HOSTS = ("www.googleapis.com", "storage.googleapis.com")
OBJECT = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/(\w+)/b/([^/]+)/o/([^/]+))?")
NOT_FOUND = 404, {"error": {"code": 404, "message": "Not found"}}, {}


@dataclasses.dataclass
class Traffic:
    requests: int = 0
    connections: int = 0
    downloaded: int = 0
    tunnelled: list = dataclasses.field(default_factory=list)  # the method and address of each request over TLS


class CloudStorage(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.delay, self.traffic, self.lock = delay, Traffic(), threading.Lock()
        self.objects, self.uploads, self.tls = {}, {}, None
        self.url = f"http://127.0.0.1:{self.server_port}"

    @property
    def environment(self):
        """What sends Google's Python client here."""
        return {"STORAGE_EMULATOR_HOST": self.url, "DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA": "1"}

    def start_tls(self, folder):
        """Return what sends TensorFlow and Arrow here too, with made-up credentials so that they look for none."""
        key = rsa.generate_private_key(65537, 2048)
        name, now = x509.Name.from_rfc4514_string("CN=emulator"), datetime.datetime.now(datetime.UTC)
        day = datetime.timedelta(1)
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(x509.SubjectAlternativeName(map(x509.DNSName, GOOGLE_HOSTS)), critical=False)
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        (bundle := folder / "emulator.pem").write_bytes(certificate.public_bytes(pem) + private)
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(bundle)
        account = {"type": "service_account", "project_id": "shop", "client_email": "test@shop.invalid"}
        account |= {"private_key_id": "1", "private_key": private.decode(), "token_uri": f"{self.url}/token"}
        (folder / "account.json").write_text(json.dumps(account))
        return {
            "https_proxy": self.url,
            "no_proxy": "127.0.0.1,localhost",
            "CURL_CA_BUNDLE": str(bundle),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
            "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json"),
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,
            "NO_GCE_CHECK": "true",
        }

    def put(self, bucket, name, content):
        checksum = base64.b64encode(google_crc32c.Checksum(bytes(content)).digest()).decode()
        updated = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        metadata = {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(content))}
        metadata |= {"generation": str(time.time_ns()), "crc32c": checksum, "updated": updated, "timeCreated": updated}
        self.objects[bucket, name] = metadata, bytes(content)
        return 200, metadata, {}

    def respond(self, method, target, headers, body):
        """Return a status, a body and headers."""
        address = urllib.parse.urlsplit(target)
        query = dict(urllib.parse.parse_qsl(address.query))
        if address.path == "/token":
            return 200, {"access_token": "token", "expires_in": 3600, "token_type": "Bearer"}, {}
        if address.path.startswith("/batch"):
            return self._batch(headers, body)
        if "upload_id" in query:
            return self._continue_upload(query["upload_id"], headers, body)
        if not (match := OBJECT.fullmatch(address.path)):
            return self._download(tuple(urllib.parse.unquote(address.path[1:]).split("/", 1)), headers)
        bucket, objects, name, copy, *destination = (part and urllib.parse.unquote(part) for part in match.groups())
        if not objects:
            return 200, {"kind": "storage#bucket", "name": bucket, "location": "EU"}, {}
        if not name:
            return self._list(bucket, query) if method == "GET" else self._upload(bucket, query, headers, body)
        if query.get("alt") == "media":
            return self._download((bucket, name), headers)
        if (bucket, name) not in self.objects:
            return NOT_FOUND
        metadata, content = self.objects[bucket, name]
        if copy:
            copied, size = self.put(*destination, content)[1], metadata["size"]
            rewritten = {"done": True, "resource": copied, "objectSize": size, "totalBytesRewritten": size}
            return 200, copied if copy == "copyTo" else rewritten, {}
        if method == "DELETE":
            del self.objects[bucket, name]
            return 204, b"", {}
        return 200, metadata, {}

    def _download(self, key, headers):
        if key not in self.objects:
            return NOT_FOUND
        metadata, content = self.objects[key]
        status, more = 200, {"x-goog-generation": metadata["generation"]}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
            if start >= len(content):
                return 416, b"", {}
            status, more["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{len(content)}"
            content = content[start:stop]
        self.traffic.downloaded += len(content)
        return status, content, more

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = sorted(name for place, name in self.objects if place == bucket and name.startswith(prefix))
        deeper = {name for name in names if delimiter and delimiter in name.removeprefix(prefix)}
        folders = {name[: name.index(delimiter, len(prefix)) + 1] for name in deeper}
        items = [self.objects[bucket, name][0] for name in names if name not in deeper]
        return 200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}, {}

    def _upload(self, bucket, query, headers, body):
        if query["uploadType"] == "multipart":
            description, body = _parts(headers, body)
            query = json.loads(description) | query
        elif query["uploadType"] == "resumable":
            name = query.get("name") or json.loads(body)["name"]
            self.uploads[upload := uuid.uuid4().hex] = bucket, name, bytearray()
            root = f"https://{headers['Host']}" if headers["Host"] in GOOGLE_HOSTS else self.url
            return 200, b"", {"Location": f"{root}/upload/storage/v1/b/{bucket}/o?upload_id={upload}"}
        generation = self.objects.get((bucket, query["name"]), [{"generation": "0"}])[0]["generation"]
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {"error": {"code": 412, "message": "Precondition failed"}}, {}
        return self.put(bucket, query["name"], body)

    def _continue_upload(self, upload, headers, body):
        bucket, name, content = self.uploads[upload]
        content += body
        if headers.get("Content-Range", "").endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        return self.put(bucket, name, self.uploads.pop(upload)[2])

    def _batch(self, headers, body):
        answers = []
        for request in _parts(headers, body):
            status, content, _ = self.respond(*request.decode().split()[:2], {}, b"")
            text = json.dumps(content) if content else ""
            answers.append(f"--part\nContent-Type: application/http\n\nHTTP/1.1 {status} X\nContent-ID: 1\n\n{text}\n")
        return 200, f"{''.join(answers)}--part--".encode(), {"Content-Type": "multipart/mixed; boundary=part"}


def _parts(headers, body):
    boundary = email.message_from_string(f"Content-Type: {headers['Content-Type']}").get_boundary().encode()
    parts = re.split(rb"\r?\n--" + re.escape(boundary), b"\n" + body)[1:-1]
    return [re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.traffic.connections += 1
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def do_GET(self):
        body = self._body()
        time.sleep(self.server.delay)
        with self.server.lock:
            self.server.traffic.requests += 1
            if isinstance(self.request, ssl.SSLSocket):
                self.server.traffic.tunnelled.append((self.command, urllib.parse.unquote(self.path)))
            status, content, headers = self.server.respond(self.command, self.path, self.headers, body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass
