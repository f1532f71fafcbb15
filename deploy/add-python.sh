# For the Dockerfile: installs Python, the wheel beside this file, and the packages that are named.
set -eu
apt-get update
apt-get install -y --no-install-recommends ca-certificates python3-venv
rm -r /var/lib/apt/lists/*
# Under /usr, which every job may read.
python3 -m venv /usr/lib/ddpctl/python
/usr/lib/ddpctl/python/bin/pip install --no-cache-dir "$(dirname "$0")"/*.whl uv "$@"
# The programs stay those of the Debian package.
rm /usr/lib/ddpctl/python/bin/ddp*
