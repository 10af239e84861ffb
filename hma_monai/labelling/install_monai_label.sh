#!/usr/bin/env bash
# Installs the MONAI Label server beside hma-monai, in the active environment.
#
# A plain `pip install monailabel` is broken: pydicom-seg holds NumPy below 2, and sam2 pulls in gigabytes. So those
# that pin too much go in without their dependencies, and then only what the server imports.
set -euo pipefail
pip=(python -m pip --disable-pip-version-check)

echo "Installing MONAI Label, which takes a minute or two."
"${pip[@]}" install --quiet --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
"${pip[@]}" install --quiet --no-warn-conflicts \
    --constraint <("${pip[@]}" list --format freeze | grep -iE '^(monai|numpy|pydantic|pydicom|torch)==') \
    cachetools 'dicomweb-client[gcp]' expiringdict fastapi girder-client httpx itk-io jsonschema passlib psutil \
    pydantic-settings pyjwt pynetdicom pynrrd python-multipart requests requests-toolbelt schedule setuptools \
    SimpleITK timeloop uvicorn watchdog
# pydicom-seg imports one constant from a private module that pydicom 3 dropped, so `monailabel` could not even start.
python - <<'END'
from importlib.util import find_spec
from pathlib import Path

for path in Path(find_spec("pydicom_seg").origin).parent.glob("*.py"):
    if b"pydicom._storage_sopclass_uids" in (code := path.read_bytes()):
        path.write_bytes(code.replace(b"pydicom._storage_sopclass_uids", b"pydicom.uid"))
END
echo "MONAI Label is installed. Start it with: hma-monai label --model DIR --studies DIR"
