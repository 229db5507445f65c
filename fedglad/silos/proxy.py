"""The server's only open port. A SuperLink lets whoever reaches it start runs, so sites meet nginx."""

import os
import shutil
from pathlib import Path

from fedglad.core.errors import InputError
from fedglad.core.files import write_text
from fedglad.silos.keys import ServerKeys
from fedglad.silos.processes import LOOPBACK, Child

# Paths are relative to this file, so that no name of the user's needs quoting.
# With a path in proxy_pass, nginx forwards the path that it matched, and not the one that was written.
_CONFIG = """\
daemon off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 4096; }}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path nginx-temp;
    proxy_temp_path nginx-temp;
    fastcgi_temp_path nginx-temp;
    scgi_temp_path nginx-temp;
    uwsgi_temp_path nginx-temp;

    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate ../server.crt;
        ssl_certificate_key ../server.key;

        location /v1/fleet/ {{
            proxy_pass https://{superlink}/v1/fleet/;
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate ../ca.crt;
            proxy_http_version 1.1;
            proxy_request_buffering off;
            proxy_buffering off;
            client_max_body_size 64m;
        }}

        location / {{
            return 403;
        }}
    }}
}}
"""


def find_nginx() -> str:
    if found := shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return found
    raise InputError(
        "--engine flower needs nginx, to guard Flower's port. On Debian: apt install nginx-light"
    )


def start_proxy(keys: ServerKeys, superlink_port: int, work: Path) -> Child:
    """`work` lies in the keys' folder."""
    write_text(
        work / "nginx.conf", _CONFIG.format(listen=keys.listen, superlink=f"{LOOPBACK}:{superlink_port}")
    )
    (work / "nginx.pid").unlink(missing_ok=True)
    return Child(
        "nginx", [find_nginx(), "-e", "stderr", "-p", str(work), "-c", str(work / "nginx.conf")], work
    )
