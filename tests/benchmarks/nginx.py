"""nginx as a read-only S3: it serves ranges for almost no CPU, adds latency and logs requests."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import certifi
import trustme

from tests.benchmarks.measurement import Figures, traffic_figures
from tests.support.processes import accepts_connections, free_port, running

_CONFIG = """
{preamble}
daemon off;
pid nginx.pid;
worker_processes 1;
worker_rlimit_nofile 16384;
events {{ worker_connections 8192; }}
http {{
    {temp_paths}
    log_format traffic '$request_method $body_bytes_sent $request_uri';
    access_log access.log traffic;
    sendfile on;
    tcp_nopush on;
    keepalive_requests 1000000;
    server {{
        listen 127.0.0.1:{port} backlog=4096 {tls};
        location / {{ {sleep} echo_exec /_files$uri; }}
        location /_files/ {{ internal; alias "{root}/"; {limit} }}
    }}
}}
"""
_TLS = "ssl; ssl_certificate server.pem; ssl_certificate_key server.pem"
_BUCKET_ONLY = re.compile(r"/[^/?]+/?(\?.*)?")


@dataclass(frozen=True, slots=True)
class Nginx:
    endpoint: str
    access_log: Path
    ca_bundle: Path | None

    @contextmanager
    def watch(self) -> Iterator[Figures]:
        """Yield figures that, after the block, hold the traffic that it caused."""
        self.access_log.write_bytes(b"")
        figures: Figures = {}
        yield figures
        kinds: Counter[str] = Counter()
        bytes_sent = 0
        for line in self.access_log.read_text().splitlines():
            method, size, target = line.split(" ", 2)
            is_listing = method == "GET" and _BUCKET_ONLY.fullmatch(target)
            kinds["list" if is_listing else method.lower()] += 1
            bytes_sent += int(size)
        figures |= traffic_figures(kinds, bytes_sent)


@contextmanager
def serve(
    root: Path, *, latency_ms: float, bytes_per_s: int | None = None, https: bool = False
) -> Iterator[Nginx]:
    """Serve the subfolders of `root` as buckets, with an optional limit per connection."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        raise SystemExit("the benchmarks need nginx with its echo module (Debian: nginx-light)")
    port = free_port()
    config = _CONFIG.format(
        # As root, nginx would serve as nobody, who may not be able to read the files.
        preamble=_load_echo_module(program) + ("user root;" if os.geteuid() == 0 else ""),
        # The built-in temporary folders need root.
        temp_paths=" ".join(
            f"{module}_temp_path temp;"
            for module in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        ),
        port=port,
        tls=_TLS if https else "",
        root=root,
        sleep=f"echo_sleep {latency_ms / 1000:.3f};" if latency_ms else "",
        # nginx pauses only between chunks; with large ones, most answers would go at full speed.
        limit=f"limit_rate {bytes_per_s}; sendfile_max_chunk 64k;" if bytes_per_s else "",
    )
    with tempfile.TemporaryDirectory(prefix="nginx-") as name:
        folder = Path(name)
        (folder / "nginx.conf").write_text(config)
        ca_bundle = _certify(folder) if https else None
        command = [program, "-p", name, "-c", "nginx.conf", "-e", "stderr"]
        with running(command, log=folder / "error.log", is_ready=lambda: accepts_connections(port)):
            protocol = "https" if https else "http"
            yield Nginx(f"{protocol}://127.0.0.1:{port}", folder / "access.log", ca_bundle)


def _certify(folder: Path) -> Path:
    """Write the server's certificate, and return a bundle of the usual size that trusts it."""
    authority, bundle = trustme.CA(), folder / "bundle.pem"
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    bundle.write_bytes(Path(certifi.where()).read_bytes() + authority.cert_pem.bytes())
    return bundle


def _load_echo_module(program: str) -> str:
    """Return the directive that loads the module, or nothing where it is not a separate file."""
    build = subprocess.run([program, "-V"], capture_output=True, text=True, check=True).stderr
    folder = re.search(r"--modules-path=(\S+)", build)
    module = Path(folder[1], "ngx_http_echo_module.so") if folder else None
    return f"load_module {module};" if module and module.exists() else ""
