import subprocess


def self_signed(folder, name):
    """The paths of a certificate for that host name or IPv4 address, and of its key."""
    folder.mkdir(exist_ok=True)
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split()
    command += ["-subj", f"/CN={name}", "-keyout", key, "-out", certificate]
    command += ["-addext", f"subjectAltName={'IP' if name[0].isdigit() else 'DNS'}:{name}"]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def tls_options(folder):
    """A server's settings, for loopback."""
    certificate, key = self_signed(folder, "127.0.0.1")
    return {"ssl_certfile": certificate, "ssl_keyfile": key}
