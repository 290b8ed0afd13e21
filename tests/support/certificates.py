import subprocess


def self_signed(folder, name):
    """The paths of a certificate for that host name, and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN={name} -addext".split()
    command += [f"subjectAltName=DNS:{name}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
